"""A run is handed back or continued only with the ingredients that made it."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from runner.jobs.staleness import OTHER_RUNNER
from runner.storage.weight_files import weight_digests
from support import SavedRun, assert_same_run, cli, refused, train
from support.data import PHOTOS, write_files
from support.projects import PROJECT, contents, edit_the_code, mend_a_label, own_modules, project  # noqa: F401

pytestmark = pytest.mark.usefixtures("project")
MINE = (*PROJECT, "optimizer=mine")
RUN = Path("outputs/run")


@pytest.mark.parametrize("pause", ["null", "1"])
@pytest.mark.parametrize(("change", "named"), [(edit_the_code, "descent.rates"), (mend_a_label, "(train)")])
def test_a_stale_run_is_refused_and_can_be_redone(change, named, pause):
    train(f"trainer.stop_after_steps={pause}", base=MINE)
    change()
    before = contents()
    for command in [(*MINE, "name=run"), ("resume", RUN, "--trust")]:
        text = refused(*command)
        assert named in text and OTHER_RUNNER not in text
    assert contents() == before
    assert_same_run(train("redo_stale=true", base=MINE), train(base=MINE, name="fresh"))
    assert "Training" not in train("redo_stale=true", base=MINE).text
    (aside,) = Path("outputs").glob("run.old-*")
    assert sorted(contents(aside).values()) == sorted(before.values())


@pytest.mark.parametrize("pause", ["null", "1"])
def test_an_edit_is_allowed_once_and_for_all(pause):
    made_with = train(f"trainer.stop_after_steps={pause}", base=MINE).read("ingredients.json")["made_with"]
    edit_the_code()
    run = train("allow_changes=true", base=MINE)
    assert [change["key"] for change in run.meta["changes"]] == ["code (descent.rates)"]
    assert run.read("ingredients.json")["made_with"] == made_with
    for factor in (0.5, 1):
        edit_the_code(factor)
        assert "Training" not in train(base=MINE).text
    edit_the_code(2)
    refused(*MINE, "name=run")


def test_a_finished_run_is_never_allowed_other_data_or_data_that_cannot_be_read():
    train(base=PROJECT)
    mend_a_label()
    refused(*PROJECT, "name=run", "allow_changes=true")
    shutil.rmtree("set")
    assert "could not be compared" in train(base=PROJECT).text
    Path("set").mkdir()
    refused(*PROJECT, "name=run")


DATASET = """
import json, torch

class Marks(torch.utils.data.Dataset):
    classes = ["a", "b"]
    def __init__(self): self.targets = json.load(open("marks.json"))
    def __len__(self): return len(self.targets)
    def __getitem__(self, index): return torch.ones(1, 4, 4), self.targets[index]
"""


def test_one_mended_label_of_your_own_dataset_is_a_change():
    write_files({"marks.py": DATASET, "marks.json": "[0, 1, 0, 1, 0, 1, 0, 1]"})
    splits = [f"data.{split}={{_target_:marks.Marks}}" for split in ("train", "val")]
    command = ("logger=none", "trainer.epochs=1", "model=mlp", "data=custom", "data.batch_size=4", *splits)
    train(base=command)
    write_files({"marks.json": "[0, 0, 0, 1, 0, 1, 0, 1]"})
    assert "(train)" in refused(*command, "name=run")
    train("seed=1", base=command, name="other")
    refused("compare", "outputs")


def test_a_comment_another_file_a_move_and_an_upgrade_are_no_change(monkeypatch):
    torch.save(dict(train(base=PROJECT, name="first").weights), "start.pt")
    command = (*MINE, "model.pretrained=start.pt")
    train("trainer.stop_after_steps=1", base=command)
    write_files({"descent/rates.py": '"""Rates."""\nFACTOR = (1)  # tuned\n', "descent/plots.py": "x = 1"})
    monkeypatch.setattr("runner.storage.provenance.runner_digest", lambda: "later")
    names = [path.name for path in Path().iterdir()]
    Path("moved").mkdir()
    for name in names:
        Path(name).rename(f"moved/{name}")
    monkeypatch.chdir("moved")
    assert_same_run(train(base=command), train(base=command, name="whole"))
    assert "Warning" not in train(base=command).text


@pytest.mark.parametrize("key", ["model.pretrained=start.pt", "init_from=outputs/first"])
def test_replaced_weights_are_a_change_and_deleted_ones_are_not(key):
    def make_weights(seed):
        torch.save(dict(train(f"seed={seed}", "restart=true", base=PROJECT, name="first").weights), "start.pt")

    make_weights(1)
    train(key, base=PROJECT)
    make_weights(2)
    assert f"weights ({key.partition('=')[0]})" in refused(*PROJECT, key, "name=run")
    Path("start.pt").unlink()
    shutil.rmtree("outputs/first")
    assert "Training" not in train(key, base=PROJECT).text


def test_a_hugging_face_folder_counts_by_its_weights_and_configs():
    def digest():
        return weight_digests({"model": {"name": "vit"}}, str(Path.cwd()))["model.name"]

    write_files({"vit/config.json": "{}"})
    save_file({"w": torch.zeros(1)}, "vit/model.safetensors")
    seen = [digest()]
    write_files({"vit/README.md": "notes"})
    assert digest() == seen[0]
    save_file({"w": torch.ones(2)}, "vit/model.safetensors")
    seen.append(digest())
    write_files({"vit/preprocessor_config.json": "{}"})
    assert len({*seen, digest()}) == 3


def test_a_module_that_is_reached_by_altering_the_path_counts():
    source = "import sys, os\nsys.path.append(os.path.abspath('shared'))\nfrom factors import FACTOR\n"
    write_files({"descent/rates.py": source, "shared/factors.py": "FACTOR = 1\n"})
    train(base=MINE)
    sys.path.remove(str(Path("shared").absolute()))
    assert "Training" not in train(base=MINE).text
    write_files({"shared/factors.py": "FACTOR = 0.5\n"})
    assert "code (factors)" in refused(*MINE, "name=run")


def test_a_run_with_no_ingredients_continues_with_its_data_checked():
    run = train(base=MINE)
    (RUN / "ingredients.json").unlink()
    (RUN / "meta.json").write_text(json.dumps(run.meta | {"runner_code": "another"}))
    assert "Training" not in train(base=MINE).text
    edit_the_code()
    assert "descent.rates" in refused(*MINE, "name=run")
    (RUN / "ingredients.json").unlink()
    mend_a_label()
    assert OTHER_RUNNER in refused(*MINE, "name=run")


def test_a_damaged_record_costs_neither_the_run_nor_the_check_of_its_data():
    train("trainer.stop_after_steps=1", base=PROJECT)
    (RUN / "ingredients.json").write_text('{"format_version": 2, "data": 3}')
    cli("resume", RUN)
    assert SavedRun(RUN).read("ingredients.json")["data"]["splits"] == SavedRun(RUN).meta["data"]["fingerprint"]


def test_an_image_that_is_edited_and_keeps_its_size_is_a_change(monkeypatch):
    monkeypatch.setattr("runner.data.stores._HASHED_FILES", 1)  # as in a set that is too large to hash in full
    for number in range(8):
        Path(f"set/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(f"set/{number % 2}/{number}.bmp")
    shutil.copytree("set", "all/train")
    shutil.copytree("set", "all/val")
    train("data.root=all", "data.drop_leaks=false", base=PHOTOS)
    Image.new("L", (8, 8), 99).save("all/train/1/5.bmp")
    assert "data fingerprint (train)" in refused(*PHOTOS, "data.root=all", "data.drop_leaks=false", "name=run")
