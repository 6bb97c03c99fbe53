"""tests/test_recipes.py holds each recipe against the same list of operators."""

import re
import sys

import pytest
import torch
import torchvision
from torch import nn

from support import TINY, TINY_DETECTOR, assert_same_run, train, trained
from support.cards import REFUSED, RefusingAsCuda
from support.parts import own

DETERMINISTIC = "trainer.deterministic=true"


def test_the_list_of_operators_is_that_of_the_installed_torch():
    listed = torch.use_deterministic_algorithms.__doc__.partition("operations will throw a")[2].partition(
        "In addition"
    )[0]
    names = set(re.findall(r"\* :\w+:`[\w.]+\.(\w+)`", listed))
    assert len(names) > 20 and names <= REFUSED.keys()
    assert all(hasattr(torch.ops.aten, name) for operators in REFUSED.values() for name in operators)


class Unpooling(nn.Module):
    """torch refuses this operator on a CPU too."""

    def __init__(self, num_classes, in_training):
        super().__init__()
        self.head, self.in_training = nn.Linear(16, num_classes), in_training

    def forward(self, images):
        if self.training == self.in_training:
            images = nn.functional.max_unpool2d(*nn.functional.max_pool2d(images, 2, return_indices=True), 2)
        return self.head(images.flatten(1))


@pytest.mark.parametrize("in_training", [True, False])
def test_an_operator_of_the_users_own_is_named_before_anything_is_written(in_training):
    model = (f"model._target_={__name__}.Unpooling", f"+model.in_training={in_training}")
    run = train(DETERMINISTIC, *model, base=own(), code=2)
    assert "max_unpooling2d" in run.text and "trainer.deterministic=false" in run.text and not run.path.exists()


def test_the_rehearsal_changes_nothing():
    assert_same_run(train(DETERMINISTIC, base=TINY), trained(name="whole"))


def test_roi_align_is_named_without_triton_and_when_it_cannot_be_compiled(monkeypatch):
    with RefusingAsCuda(has_triton=False):
        assert "roi_align_backward" in train(DETERMINISTIC, base=TINY_DETECTOR, code=2).text

    def failing(*_):
        raise RuntimeError("Failed to find C compiler.")

    # This takes the path of torchvision's on a GPU with Triton.
    module = sys.modules[torchvision.ops.roi_align.__module__]
    monkeypatch.setattr(module, "_has_ops", lambda: False)
    monkeypatch.setattr(module, "_roi_align", module._roi_align)
    monkeypatch.setattr(torch, "compile", lambda function, **_: failing)
    text = train(DETERMINISTIC, base=TINY_DETECTOR, code=2).text
    assert "roi_align" in text and "Failed to find C compiler" in text
