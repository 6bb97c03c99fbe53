"""trainer.sync_bn must leave the model's function as it is."""

import pytest
import timm
import torch
from torch import nn

from runner.errors import UserError
from runner.models.batchnorm import synchronise_batchnorm


@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "regnetx_002", "resnet10t"])
def test_a_timm_model_keeps_its_function_and_its_weights_names(name):
    torch.manual_seed(0)
    model, images = timm.create_model(name, num_classes=3).eval(), torch.randn(2, 3, 32, 32)
    before, names = model(images), list(model.state_dict())
    synchronise_batchnorm(model)
    assert torch.equal(model(images), before) and list(model.state_dict()) == names
    kinds = {type(layer) for layer in model.modules() if hasattr(layer, "running_mean")}
    assert kinds and all(issubclass(kind, nn.SyncBatchNorm) for kind in kinds)


def test_a_layer_with_a_forward_of_its_own_is_refused():
    class Rectified(nn.BatchNorm2d):
        def forward(self, images):
            return super().forward(images).relu()

    with pytest.raises(UserError, match="forward of 1, a Rectified"):
        synchronise_batchnorm(nn.Sequential(nn.BatchNorm1d(3), Rectified(3)))
