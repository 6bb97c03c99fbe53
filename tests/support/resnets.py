"""ResNets with one block in each stage, which keep their names and strides and take a third of the time."""

import pytest
from torchvision.models import ResNet


@pytest.fixture
def shallow_resnets(monkeypatch):
    real = ResNet.__init__
    monkeypatch.setattr(ResNet, "__init__", lambda self, block, layers, **more: real(self, block, [1] * 4, **more))
