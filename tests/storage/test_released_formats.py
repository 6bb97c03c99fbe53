"""What a release wrote must open in every later one. tests/fixtures/README.md says how these were made."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from runner.config import catalog
from runner.config.keys import UNSET, Role
from runner.config.tree import under
from support import ROOT, SavedRun, cli, refused
from support.data import picture

FORMATS = sorted(path.name for path in (ROOT / "tests/fixtures").glob("format-*"))


@pytest.fixture(params=FORMATS)
def saved(request):
    return Path(shutil.copytree(ROOT / "tests/fixtures" / request.param, "saved"))


def test_todays_format_has_a_fixture():
    from runner.storage.format import FORMAT_VERSION

    assert f"format-{FORMAT_VERSION}" in FORMATS


@pytest.mark.parametrize(("name", "steps"), [("classifier", 12), ("detector", 4)])
def test_a_run_evaluates_predicts_and_resumes(saved, name, steps):
    run = SavedRun(saved / name)
    best, rows = run.summary["best"], run.rows
    prefix = "val_ema/" if best["selected"] == "ema" else "val/"
    recorded = {
        f"val/{key.removeprefix(prefix)}": value for key, value in best["metrics"].items() if key.startswith(prefix)
    }
    scored = cli("eval", run.path, "--json").json["metrics"]
    assert {key: scored[key] for key in recorded} == pytest.approx(recorded, abs=1e-3)
    assert len(cli("predict", run.path, picture("a.jpg"), "--json").json) == 1
    cli("resume", run.path)
    assert (run.summary["status"], run.summary["step"]) == ("finished", steps) and run.rows[: len(rows)] == rows


def test_a_sweep_resumes_and_compares(saved):
    assert "1 job(s) are over already" in cli("resume", saved / "sweep").text
    assert [arm["n"] for arm in cli("compare", saved / "sweep", "--json").json["arms"]] == [2]


AS_MADE = ("logger=none", "trainer.threads=1", "output_root=saved")
FAIR = (
    *AS_MADE,
    *["name=fair", "sweeps=fair_optimizers", "optimizer=sgd,adamw", "tune.lr_factors=[1,10]", "tune.seeds=2"],
    *["model.widths=[4]", "trainer.max_steps=12"],
)
FOLDER = (
    *AS_MADE,
    *["name=folder", "data=image_folder", "data.root=saved/photos", "data.val_fraction=0.25", "data.image_size=8"],
    *["data.batch_size=4", "model.widths=[4]", "trainer.epochs=3"],
)


def test_a_repeated_command_continues_a_run_whose_defaults_have_changed(saved):
    command = (
        *("name=detector", "data=shapes", "data.train_images=4", "data.val_images=2", "data.batch_size=2"),
        *("data.image_size=64", "model=timm_detector", "model.backbone=lcnet_035", "model.fpn_channels=8"),
        *("model.head_width=8", "model.options={box_batch_size_per_image:16,rpn_post_nms_top_n_test:16}"),
        *("optimizer.momentum=0", "trainer.epochs=2"),
    )
    assert "from step 3" in cli(*AS_MADE, *command).text and "nothing was trained" in cli(*AS_MADE, *command).text
    assert SavedRun(saved / "detector").checkpoint()["config"]["model"]["options"]["box_positive_fraction"] == 0.5
    assert "rpn_pre_nms_top_n_train: 600 -> 5" in refused(*AS_MADE, *command, "model.options.rpn_pre_nms_top_n_train=5")


@pytest.mark.parametrize("command", [FOLDER, ("resume", "saved/folder", "data.root=saved/photos")])
def test_a_run_keeps_its_automatic_split(saved, command):
    run = SavedRun(saved / "folder")
    before = run.meta["data"]
    assert "from step 4" in cli(*command).text and "nothing was trained" in cli(*command).text
    assert (run.meta["data"], run.meta["changes"][1:], run.summary["step"]) == (before, [], 9)
    scored, recorded = cli("eval", run.path, "--json").json["metrics"], run.summary["best"]["metrics"]
    assert {name: scored[name] for name in recorded} == pytest.approx(recorded, rel=1e-6)  # another CPU recorded them


def test_every_key_since_the_first_release_states_its_released_value():
    first = set((ROOT / "tests/fixtures/format-1/keys.txt").read_text().split())
    keys = dict(catalog.SHARED_KEYS)
    for entry in catalog.ENTRIES.values():
        keys |= catalog.keys_of(entry) if entry.target in first else {}
    unstated = [name for name, key in keys.items() if key.released is UNSET and key.role is not Role.HARMLESS]
    assert [name for name in unstated if name not in first and not under(name, "logger")] == []


def replace_in(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new, 1))


def test_a_later_version_with_more_keys_trains_nothing_again_and_compares_as_before(saved):
    """That version halves the lr by default, and has a further key that only its YAML knows of."""
    for folder in ("runner", "conf", "sweeps"):
        shutil.copytree(ROOT / folder, Path("later", folder))
    replace_in("later/conf/trainer/default.yaml", "epochs:", "gain: 0.5\nplain: 3\nepochs:")
    replace_in(
        "later/runner/config/schema.py", "    epochs:", "    gain: float = key(positive, released=1.0)\n    epochs:"
    )
    replace_in("later/runner/setup/state.py", "config.lr_scale", "config.lr_scale * trainer.gain")
    compare = ["compare", "saved/fair", "--json"]
    commands = [
        FAIR,
        ["resume", "saved/fair"],
        compare,
        [*FAIR, "tune.seeds=3"],
        [*FAIR, "tune.seeds=3"],
        compare,
        ["resume", "saved/classifier"],
        FOLDER,
        [*FOLDER, "name=new"],
    ]
    program = f"from runner.cli.main import main\nfor one in {commands}: print('@', main(one), flush=True)"
    environment = os.environ | {"PYTHONPATH": f"later{os.pathsep}{os.environ['PYTHONPATH']}"}
    before, jobs = cli(*compare).json, sorted(os.listdir("saved/fair"))
    assert {arm["label"]: arm["mean"] for arm in before["arms"]} == {
        "optimizer=sgd": 37 / 359,
        "optimizer=adamw": 36 / 359,
    }

    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    *texts, rest = done.stdout.split("@ 0\n")
    assert [text.count("Training") for text in texts] == [0, 0, 0, 2, 0, 0, 1, 1, 1] and not rest, done.stdout
    same, grown = (json.loads(texts[index].splitlines()[-1]) for index in (2, 5))
    assert not before["counts_images"] and "seeds alone" in before["verdict"]
    assert same == before and [arm["n"] for arm in grown["arms"]] == [3, 3]
    assert len([name for name in os.listdir("saved/fair") if "=" in name and name not in jobs]) == 2
    places = ("fair/optimizer=sgd,seed=3", "classifier", "folder", "new")
    gains = [yaml.safe_load((saved / place / "config.yaml").read_text())["trainer"]["gain"] for place in places]
    assert gains == [1, 1, 1, 0.5]
