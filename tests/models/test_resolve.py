"""The step that settles a config's open values."""

import pytest
import timm

from runner.config.changes import RESOLVED
from runner.config.compose import Composer
from runner.config.compose import resolve as as_settings
from runner.config.tree import flatten
from runner.config.validate import validate
from runner.setup.data import load_data
from runner.setup.resolve import resolve
from support import train
from support.data import PHOTOS, cache_on_hub, photo_folder

pytestmark = pytest.mark.quick

OPEN = ("data.image_size=auto", "data.eval_crop=auto", "data.resize=auto")
UNNEEDED = ("data.pixel_min", "data.group_column")  # These images have 8 bits and no table.
VIT = ("model=timm", "model.name=test_vit", "model.pretrained=true")


def config_of(*overrides):
    composed = Composer().compose(["data=image_folder", f"data.root={photo_folder('set')}", *overrides])
    return validate(as_settings(composed))[0]


@pytest.mark.parametrize("published", [False, True])
def test_every_open_value_is_settled_with_a_reason_and_no_model_is_built(published, monkeypatch):
    monkeypatch.setattr(timm, "create_model", None)
    config = config_of(*OPEN, *(VIT if published else ()))
    resolved = resolve(config, load_data, threads=3)
    before, after = flatten(config.settings), flatten(resolved.config.settings)
    expected = {
        "trainer.threads": 3,
        "data.split_by": "content",
        "data.labels": "single",
        "data.pixel_max": None,
        "data.image_size": 224,
        "data.eval_crop": 0.875,
        "data.resize": "crop",
        "data.min_crop_area": 0.35,
        "monitor.metric": "val/top1",
        "monitor.mode": "max",
    }
    if published:
        weights = timm.get_pretrained_cfg("test_vit")
        expected |= {"data.image_size": 160, "data.eval_crop": weights.crop_pct, "model.pretrained": weights.hf_hub_id}
    assert {key: value for key, value in after.items() if value != before[key]} == expected
    assert resolved.reasons.keys() == expected.keys() and all(resolved.reasons.values())
    assert not [key for key, value in RESOLVED.items() if key in after and after[key] is value and key not in UNNEEDED]
    again = resolve(resolved.config, load_data, threads=1)
    assert (again.config.settings, again.reasons) == (resolved.config.settings, {})


def test_a_run_saves_the_reasons_and_keeps_them_when_it_resumes():
    cache_on_hub("timm/test_vit.r160_in1k", timm.create_model("test_vit").state_dict())
    base = (*(line for line in PHOTOS if "widths" not in line), f"data.root={photo_folder('set')}", *VIT, *OPEN)
    base += ("trainer.max_steps=2",)
    first = train("trainer.stop_after_steps=1", base=base).meta["resolved"]
    assert {"data.image_size", "model.pretrained", "monitor.metric"} <= first.keys()
    assert train(base=base).meta["resolved"] == first
