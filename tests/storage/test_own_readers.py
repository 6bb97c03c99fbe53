"""Stored runs whose own reader has an argument by the name of one of the runner's keys."""

from pathlib import Path

import pytest
import yaml

from support import TINY_DETECTOR, assert_same_run, cli, refused, train
from support.data import PHOTOS, coco_document, photo_folder, write_coco
from support.formats import as_format_1

READER = """
from pathlib import Path

def read(root, fold=7, resize=20, transforms="none"):
    Path("given").write_text(repr([fold, resize, transforms]))
    files = {name: sorted(Path(root, name).glob("*/*")) for name in ("train", "val")}
    return {name: [(file, file.parent.name) for file in files[name]] for name in files}
"""


@pytest.mark.parametrize(
    ("own", "given"),
    [({}, [7, 20, "none"]), ({"fold": 1, "resize": 32}, [1, 32, "none"]), ({"resize": "pad"}, [7, "pad", "none"])],
)
def test_it_keeps_the_argument_to_itself(own, given):
    Path("folding.py").write_text(READER)
    base = (*PHOTOS, f"data.root={photo_folder('set')}", "data._target_=folding.read", "trainer.threads=1")
    # That release gave such a reader these values, and itself ran as with none of them.
    first = ("data.resize=crop", "data.flip=true", "trainer.freeze_bn=none", "data.group_copies=false")
    first += ("data.near_copies=false", "data.drop_leaks=false")
    whole, run = train(*first, base=base, name="whole"), train(*first, "trainer.stop_after_steps=2", base=base)
    as_format_1(run.path, revision=1)
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    config["data"] |= own
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))
    typed = [f"data.{name}={value}" for name, value in own.items()]
    cli("resume", run.path, "--trust", "trainer.stop_after_steps=1")
    assert_same_run(train(*typed, base=base), whole)
    assert Path("given").read_text() == repr(given)
    assert (
        cli("eval", run.path, "--trust", "--json").json["metrics"]["val/loss"]
        == whole.summary["best"]["metrics"]["val/loss"]
    )
    assert "data.folds" in refused(*base, "data.fold=1", "name=new")


OBJECT_READER = """
import json
from pathlib import Path

def read(root, tile=7):
    Path("given").write_text(repr(tile))
    return dict.fromkeys(["train"], json.loads(Path(root, "labels.json").read_text()))
"""


@pytest.mark.parametrize(("own", "given"), [({}, 7), ({"tile": 32}, 32)])
def test_a_reader_s_own_tile_does_not_cut_the_images(own, given):
    Path("slides.py").write_text(OBJECT_READER)
    write_coco("set/labels.json", coco_document(8), "set")
    model = [line for line in TINY_DETECTOR if line.startswith(("model", "logger", "data.image_size"))]
    base = ("data=coco", "data.root=set", "data._target_=slides.read", "data.val_fraction=0.25", *model)
    base += ("data.tile=none", "data.batch_size=2", "trainer.max_steps=2", "trainer.threads=1")
    whole, run = train(base=base, name="whole"), train("trainer.stop_after_steps=1", base=base)
    as_format_1(run.path, revision=1)
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    config["data"].pop("tile", None)
    config["data"] |= own
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))
    cli("resume", run.path, "--trust")
    assert Path("given").read_text() == repr(given)
    assert_same_run(run, whole)
