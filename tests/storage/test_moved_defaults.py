"""A default or a recipe can change with no code, and stored runs and sweeps go on as they were made."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import yaml

from runner.config import builtin, catalog
from runner.config.tree import flatten
from runner.storage.upgrade import defaults
from support import ROOT, SavedRun, assert_same_run, cli, python, refused
from support.data import write_files
from support.formats import FOLDER, as_format_1, fixture

KEEP = "tests/fixtures/keep_defaults.py"
RECIPE = ("experiment=fashion_mnist", "data=digits", "model.widths=[4]", "trainer.max_steps=2", "logger=none")


def test_the_former_version_of_each_changed_file_was_kept():
    script = runpy.run_path(str(ROOT / KEEP))
    assert script["todays_files"]() == script["kept_files"](), f"A built-in config file has changed: run {KEEP}"


def test_each_added_key_has_the_value_that_behaves_as_before():
    first = set((ROOT / "tests/fixtures/format-1/keys.txt").read_text().split())
    sections = [{entry.group: {"_target_": target}} for target, entry in catalog.ENTRIES.items()]
    sections += [{"logger": option} for option in builtin.options("logger").values()]
    sections += [{"scheduler": {"name": name}} for name in builtin.options("scheduler")]
    added = set()
    for section in sections:
        today = flatten(defaults._defaults_for(section, defaults.REVISION)).keys()
        for revision in range(defaults.REVISION):
            added |= today - flatten(defaults._defaults_for(section, revision)).keys()
        if set(map(str, flatten(section).values())) & first:
            added |= {key for key in today - first if not key.endswith("_target_")}
    assert "data.group_copies" in added and added <= defaults.ADDED_KEYS.keys(), "See added_keys.yaml"
    assert defaults.ADDED_KEYS.keys() <= builtin.known_keys()


def replace_in(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new, 1))


def make_a_later_version():
    """It mirrors images, has another lr and another model in a recipe, and adds a key that is on by default."""
    for folder in ("runner", "conf", "sweeps"):
        shutil.copytree(ROOT / folder, Path("later", folder))
    Path("later/tests/fixtures").mkdir(parents=True)
    for file in (KEEP, "tests/fixtures/defaults.yaml"):
        shutil.copy(ROOT / file, Path("later", file))
    replace_in("later/conf/data/_photos.yaml", "flip: false", "flip: true")
    replace_in("later/conf/data/_photos.yaml", "shrink: 1.5", "shrink: 2")
    replace_in("later/conf/optimizer/adamw.yaml", "lr: 0.002", "lr: 0.5")
    replace_in("later/conf/experiment/fashion_mnist.yaml", "/model: small_cnn", "/model: mlp")
    replace_in("later/conf/experiment/fashion_mnist.yaml", "model:\n  depth: 2\n", "")
    replace_in("later/conf/trainer/default.yaml", "\nmax_steps:", "\ngain: true\nmax_steps:")
    replace_in("later/runner/config/trainer_keys.py", "\n    amp:", "\n    gain: bool\n    amp:")
    replace_in("later/runner/storage/upgrade/added_keys.yaml", "\nnotes:", "\ntrainer.gain: false\nnotes:")
    python(f"later/{KEEP}")


def settings_of(run):
    return flatten(yaml.safe_load(Path(run, "config.yaml").read_text()))


def test_runs_and_sweeps_of_each_format_continue_in_a_version_whose_defaults_have_moved():
    saved = fixture(1)
    whole = SavedRun(Path("outputs/whole"))
    cli("-m", *RECIPE, "seed=0,1", "name=whole")
    commands = [FOLDER]
    for version in (1, 2):
        run, sweep = (*RECIPE, f"name=run{version}"), ("-m", *RECIPE, "seed=0,1", f"name=sweep{version}")
        cli(*run, "trainer.stop_after_steps=1")
        shutil.copytree(whole.path, f"outputs/sweep{version}", ignore=shutil.ignore_patterns("seed=1", "report.html"))
        commands += [run, sweep]
    for name in ("run1", "sweep1"):
        as_format_1(Path("outputs", name), revision=1)
    shutil.copytree("outputs/sweep2", "outputs/resumed")
    shutil.copytree("outputs/sweep2", "outputs/lost", ignore=shutil.ignore_patterns("sweep.json"))
    # A user's file that names only the reader takes its other keys from the built-in one.
    write_files({"own/data/mine.yaml": "_target_: runner.components.image_folder\n"})
    own = ("--config-dir", "own", *FOLDER, "data=mine", "name=own")
    cli(*own, "trainer.stop_after_steps=1")
    commands += [
        own,
        ("resume", "outputs/resumed"),
        ("-m", *RECIPE, "seed=0,1", "name=lost"),
        ("rerun", "outputs/run2", "name=rerun"),
        ("rerun", "outputs/sweep2", "seed=1", "name=rerun_sweep"),
        (*RECIPE, "name=new"),
        (*FOLDER, "name=new"),
        (*RECIPE, "name=whole", "restart=true", "output_root=restarted"),
    ]
    shutil.copytree("outputs/run2", "restarted/whole")

    make_a_later_version()
    program = "import sys; sys.path.insert(0, 'later')\nfrom runner.cli.main import main\n"
    program += "from runner.reports import report; report.write_report = lambda *_: False\n"
    python("-c", f"{program}for command in {commands}: assert main(command) == 0, command", timeout=600)

    as_made = {"run1": 0, "run2": 0, "rerun": 0, "rerun_sweep/run": 1}
    as_made |= {f"{name}/seed=1": 1 for name in ("sweep1", "sweep2", "resumed", "lost")}
    for name, seed in as_made.items():
        run = SavedRun(Path("outputs", name))
        assert_same_run(run, SavedRun(whole.path / f"seed={seed}"))
        assert settings_of(run.path)["trainer.gain"] is False and not run.meta["changes"]
    for name, values in {"folder": (True, 1.5), "own": (False, 1.5), "new": (True, 2)}.items():
        settings = settings_of(saved / name)
        assert (settings["data.flip"], settings["data.shrink"]) == values
        assert SavedRun(saved / name).summary["step"] == 9
    for place in ("outputs/new", "restarted/whole"):
        new = settings_of(place)
        assert (new["model._target_"], new["optimizer.lr"], new["trainer.gain"]) == ("runner.components.mlp", 0.5, True)


def test_a_job_that_an_earlier_command_planned_is_started_although_keys_were_added():
    folder = Path("outputs/sweep")
    cli("-m", *RECIPE, "seed=0,1", "name=sweep")
    shutil.rmtree(folder / "seed=1")
    as_format_1(folder, revision=1)
    sweep = json.loads((folder / "sweep.json").read_text())
    sweep["jobs"]["seed=1"] |= {"identity": "of other keys", "data": "hashed otherwise"}
    (folder / "sweep.json").write_text(json.dumps(sweep))
    cli("resume", folder, "seed=0")
    assert SavedRun(folder / "seed=1").summary["status"] == "finished"


@pytest.mark.parametrize("revision", ["../../own", -1, 0.5, None])
def test_a_folder_can_name_only_a_revision_that_the_runner_has(revision):
    file = fixture(2) / "sweep/sweep.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"defaults_revision": revision}))
    assert str(file) in refused("resume", file.parent) and not (file.parent / "seed=1").exists()
