import sys

import pytest
import torch
from torch import nn

from support import TINY, assert_resumes_and_scores_again, assert_same_run, refused, train

SEEN = []


class Net(nn.Module):
    def __init__(self, num_classes, views):
        super().__init__()
        self.views = views
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.3), nn.Conv2d(4, 4, 3))
        self.head = nn.Linear(64, num_classes)

    def forward(self, images):
        features = self.body(images)
        SEEN.append(features.is_contiguous(memory_format=torch.channels_last))
        in_this_mode = self.views == ("train" if self.training else "eval")
        return self.head(features.view(len(images), -1) if in_this_mode else features.flatten(1))


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setitem(sys.modules, "laid", sys.modules[__name__])
    return (*(line for line in TINY if "widths" not in line), "~model", "+model._target_=laid.Net", "data.image_size=8")


@pytest.mark.parametrize("views", ["never", "train", "eval"])
def test_the_layout_is_used_where_it_works_and_the_trial_leaves_no_trace(own, views):
    base, works = (*own, f"+model.views={views}"), views == "never"
    run = assert_resumes_and_scores_again(base, "--trust")
    assert run.meta["channels_last"] == SEEN[-1] == works
    assert_same_run(run, train(f"trainer.channels_last={works}", base=base, name="told"))
    if not works:
        assert "trainer.channels_last=false" in refused(*base, "trainer.channels_last=true")


def test_a_resumed_run_keeps_the_layout_of_its_checkpoint(own):
    base = (*own, "+model.views=never")
    run = train("trainer.stop_after_steps=1", base=base)
    torch.save(run.checkpoint() | {"channels_last": False}, run.path / "checkpoints/last.pt")
    SEEN.clear()
    assert not train(base=base).meta["channels_last"] and not any(SEEN)
