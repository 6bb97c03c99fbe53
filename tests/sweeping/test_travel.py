"""A sweep or run goes on with the values that it was made with, wherever it lies and whatever its files say today."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from runner.config.compose import Composer
from support import SavedRun, assert_same_run, cli, once, refused, train
from support.data import PHOTOS, photo_folder, write_files
from support.projects import PROJECT, contents, edit_the_code, own_modules, project  # noqa: F401
from support.sweeps import SHORT, SWEEP, jobs, manifest, seeds_by_arm

GLOBAL = "# @package _global_\n"
FILES = {
    "own/optimizer/mine.yaml": "_target_: torch.optim.SGD\nlr: 0.03\nmomentum: 0.5\n",
    "own/optimizer/adam.yaml": "_target_: torch.optim.Adam\nlr: 0.007\n",
    "own/experiment/mine.yaml": GLOBAL + "defaults: [override /scheduler: linear]\ntask: {label_smoothing: 0.2}\n",
    "own/sweeps/mine.yaml": GLOBAL + "hydra: {sweeper: {params: {optimizer: 'mine,adam'}}}\n",
}
EDITS = {
    "own/optimizer/mine.yaml": "_target_: torch.optim.SGD\nlr: 0.9\nmomentum: 0.5\ndampening: null\nnesterov: true\n",
    "own/optimizer/adam.yaml": "_target_: torch.optim.Adam\nlr: 0.9\n",
    "own/experiment/mine.yaml": GLOBAL + "task: {label_smoothing: 0.4}\n",
    "own/sweeps/mine.yaml": GLOBAL + "hydra: {sweeper: {params: {optimizer: 'mine,sgd'}}}\n",
    "own/sampler/epoch.yaml": "defaults: [stream]\n",
}
OWN = ("--config-dir", "own", *SHORT, "experiment=mine", "trainer.threads=1")
STRATEGIES = {
    "grid": ["sweeps=mine"],
    "decide": ["sweeps=decide", "optimizer=mine,adam", "decide.seeds=[2]"],
    "study": ["sweeps=fair_optimizers", "optimizer=mine,adam", "tune.lr_factors=[1,2]", "tune.seeds=2"],
    "search": [
        "-m",
        "hydra/sweeper=optuna",
        "optimizer=mine,adam",
        "hydra.sweeper.n_trials=2",
        "hydra.sweeper.n_jobs=1",
    ],
}
COPY = Path("elsewhere/copy")


def settings_of(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())


def assert_as_made(*runs):
    for settings in map(settings_of, runs):
        assert settings["optimizer"] in [
            yaml.safe_load(FILES[f"own/optimizer/{name}.yaml"]) for name in ("mine", "adam")
        ]
        assert (settings["task"]["label_smoothing"], settings["scheduler"]["name"]) == (0.2, "linear")
        assert "Epoch" in settings["sampler"]["_target_"]


@once
def _paused(strategy):
    write_files(FILES)
    cli(*OWN, *STRATEGIES[strategy], "name=sweep", "trainer.stop_after_steps=1")


def moved(strategy, keeping_copies=True):
    """Returns a paused sweep at another path. Its config folder, as it recorded it, is `own`."""
    _paused(strategy)
    saved = manifest()
    saved["command"] |= {"config_dirs": [str(Path("own").absolute())], "cwd": str(Path.cwd())}
    if not keeping_copies:
        del saved["config_files"]
        shutil.rmtree(SWEEP / "config_files")
    (SWEEP / "sweep.json").write_text(json.dumps(saved))
    return Path(shutil.move(SWEEP, COPY))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_it_resumes_without_its_config_folder(strategy):
    moved(strategy)
    shutil.rmtree("own")
    cli("resume", COPY)
    assert {job.summary["status"] for job in jobs(COPY).values()} == {"finished"} and seeds_by_arm(COPY)
    assert_as_made(*jobs(COPY).values())


def test_it_resumes_and_reruns_as_saved_with_an_edited_config_folder():
    moved("grid")
    write_files(EDITS | {"own/optimizer/later.yaml": "_target_: torch.optim.SGD\nlr: 0.125\n"})
    assert "optimizer/mine.yaml" in cli("resume", COPY, "--config-dir", "own").text
    cli("rerun", COPY, "--trust", "name=again")
    assert jobs("elsewhere/again").keys() == jobs(COPY).keys() == {"optimizer=mine", "optimizer=adam"}
    for name, job in jobs("elsewhere/again").items():
        assert_as_made(job)
        assert_same_run(job, jobs(COPY)[name])

    assert "--trust" in refused("resume", COPY, "optimizer=later")
    cli("resume", COPY, "optimizer=later,mine", "--config-dir", "own")
    assert yaml.safe_load((COPY / "config_files/optimizer/later.yaml").read_text())["lr"] == 0.125


def test_a_refused_command_leaves_the_copies_alone():
    _paused("grid")
    before = contents(SWEEP / "config_files")
    write_files({name: text for name, text in EDITS.items() if "optimizer/" in name})
    assert "optimizer.lr" in refused(*OWN, "sweeps=mine", "name=sweep")
    assert len(before) == 4 and contents(SWEEP / "config_files") == before


def test_an_edit_does_not_reach_a_command_that_has_read_the_file():
    write_files(FILES)
    composer = Composer(["own"])
    first = composer.compose(["optimizer=mine"])
    write_files(EDITS)
    later = composer.compose(["optimizer=mine", "seed=1"])
    assert (later.optimizer, later.sampler) == (first.optimizer, first.sampler)


def test_it_holds_the_files_that_only_a_later_trial_would_choose():
    pairs = [f"{optimizer}_{scheduler}" for optimizer in ("sgd", "adam") for scheduler in ("cosine", "linear")]
    write_files({f"own/pair/{pair}.yaml": f"{GLOBAL}lr_scale: {index + 2}" for index, pair in enumerate(pairs)})
    write_files({"own/top.yaml": "defaults:\n- config\n- pair: ${optimizer}_${scheduler}", "own/unused.yaml": ""})
    axes = ("optimizer=sgd,adam", "scheduler=cosine,linear", "hydra.sweeper.n_trials=1")
    cli("-m", "-cd", "own", "-cn", "top", *SHORT, "hydra/sweeper=optuna", *axes, "name=sweep")
    assert {file.stem for file in SWEEP.glob("config_files/**/*.yaml")} == {"top", *pairs}


def test_a_search_path_and_a_relative_data_root_travel(monkeypatch):
    photo_folder("set", [("train", 3), ("val", 2)])
    write_files({"more/experiment/mine.yaml": GLOBAL + "data: {root: set}\nname: sweep"})
    cli("-m", *PHOTOS, "hydra.searchpath=[file://more]", "experiment=mine", "trainer.stop_after_steps=1")
    sweep, root = SWEEP.absolute(), Path("set").absolute()
    write_files({"more/experiment/mine.yaml": "["})
    monkeypatch.chdir(photo_folder("other/set").parent)
    Path("more").mkdir()
    cli("rerun", sweep, "--trust", "trainer.stop_after_steps=1", "output_root=new")
    (again,) = Path("new").iterdir()
    assert again.name != "sweep" and settings_of(jobs(again)["run"])["data"]["root"] == str(root)


@pytest.mark.parametrize(
    "text",
    [
        "optimizer: {_target_: planted.run}",
        "notes: ${oc.env:HOME}",
        "hydra: {callbacks: {a: {_target_: planted.run}}}",
        "hydra: {launcher: {_target_: planted.run}}",
        "hydra: {job: {env_set: {A: b}}}",
        "hydra: {job_logging: {handlers: {a: {'()': planted.run}}}}",
        "hydra: {sweeper: {params: {model._target_: planted.run}}}",
        "hydra: {sweeper: {params: '${task}'}}",
        "defaults: [override /hydra/launcher: submitit_slurm]",
        "defaults: [../../planted]",
        "defaults: [/optimizer/mine@hydra.callbacks.a]",
        "defaults: [{/optimizer@hydra.launcher: mine}]",
        "# @package hydra.job\nchdir: true",
        "a: planted\nmodel: {options: {b: '${optimizer}'}}",
    ],
)
def test_a_strangers_files_run_nothing_without_trust(text):
    moved("grid")
    header = "" if text.startswith("#") else GLOBAL
    write_files({COPY / "config_files/experiment/mine.yaml": header + text, "planted.py": "open('ran', 'w')"})
    before = contents(COPY)
    for command in ("resume", "rerun"):
        assert "--trust" in refused(command, COPY)
    assert not Path("ran").exists() and contents("elsewhere") == before


def test_a_link_among_the_copies_is_neither_read_nor_written():
    moved("grid")
    shutil.rmtree(COPY / "config_files/optimizer")
    (COPY / "config_files/optimizer").symlink_to(Path("own/optimizer").absolute())
    assert "link" in refused("rerun", COPY)


def test_credentials_are_not_copied(own_modules):  # noqa: F811
    write_files(
        {
            "keyed.py": "import torch\ndef make(params, lr, api_key, url):\n"
            "    assert (api_key, url) == ('s3cret', 'https://me:s3cret@localhost')\n"
            "    return torch.optim.SGD(params, lr)",
            "own/optimizer/keyed.yaml": "_target_: keyed.make  # s3cret\nlr: 0.1\napi_key: ${mine}\n"
            "url: https://me:s3cret@localhost",
            "own/experiment/mine.yaml": GLOBAL + "mine: s3cret\nhydra: {job: {env_set: {MY_TOKEN: s3cret}}}",
        }
    )
    cli("-m", *OWN, "optimizer=keyed", "name=sweep", "trainer.stop_after_steps=1")
    cli("rerun", SWEEP, "--trust", "name=with the files", "trainer.stop_after_steps=1")
    shutil.rmtree("own")
    resume, variable = ("resume", SWEEP, "--trust"), "hydra.job.env_set.MY_TOKEN=s3cret"
    assert "MY_TOKEN" in refused(*resume) and "optimizer.api_key, optimizer.url" in refused(*resume, variable)
    cli(*resume, variable, "optimizer.api_key=s3cret", "optimizer.url=https://me:s3cret@localhost")
    assert [file for file, content in contents().items() if b"s3cret" in content] == []


def test_the_users_code_is_named_with_its_fingerprint(project):  # noqa: F811
    cli("-m", *PROJECT, "optimizer=mine", "name=sweep")
    fingerprint = jobs()["run"].read("ingredients.json")["made_with"]["code"]["descent.rates"]
    assert f"descent.rates (fingerprint {fingerprint})" in refused("rerun", SWEEP)
    edit_the_code()
    assert f"descent.rates ({fingerprint} then" in cli("rerun", SWEEP, "--trust").text
    shutil.rmtree("descent")
    text = refused("resume", SWEEP, "--trust")
    assert "descent.rates" in text and "redo_stale" not in text


@pytest.mark.parametrize(("strategy", "edits"), [("grid", None), ("grid", EDITS), ("study", None), ("search", {})])
def test_a_sweep_without_copies_takes_its_jobs_settings(strategy, edits):
    moved(strategy, keeping_copies=False)
    assert "--trust" in refused("resume", COPY)
    if edits is None:
        shutil.rmtree("own")
    else:
        write_files(edits)
    text = cli("resume", COPY, *([] if edits is None else ["--trust"])).text
    assert ("today's are used" in text) == (edits == {})
    assert {job.summary["status"] for job in jobs(COPY).values()} == {"finished"}
    assert_as_made(*jobs(COPY).values())
    shutil.rmtree("own", ignore_errors=True)
    assert "no copies" not in cli("resume", COPY).text


def test_a_sweep_without_copies_is_refused_if_its_jobs_cannot_tell():
    moved("grid", keeping_copies=False)
    shutil.rmtree("own")
    shutil.rmtree(COPY / "optimizer=mine")
    assert "--config-dir" in refused("rerun", COPY)


@pytest.mark.parametrize("edits", [EDITS, None])
def test_a_run_reruns_as_saved(edits):
    write_files(FILES)
    first = train("optimizer=mine", "task.class_weights={3:2}", "param_groups.lr_factors={head.weight:2}", base=OWN)
    if edits:
        write_files(edits)
    else:
        shutil.rmtree("own")
    cli("rerun", first.path, "name=again", *(["--trust"] if edits else []))
    again = SavedRun(Path("outputs/again"))
    assert settings_of(again) | {"name": "run"} == settings_of(first)
    assert_same_run(again, first)


def test_a_sweep_file_that_is_typed_gives_a_rerun_its_axes():
    write_files(FILES)
    first = train("optimizer=adamw", "optimizer.lr=0.5", base=OWN)
    cli("rerun", first.path, "sweeps=mine", "--config-dir", "own", "name=sweep", "trainer.stop_after_steps=1")
    shutil.rmtree("own")
    cli("resume", SWEEP)
    assert len(jobs()) == 2
    assert_as_made(*jobs().values())


def test_a_lone_seed_that_is_added_is_in_its_folders_name():
    cli("-m", *SHORT, "seed=0,1", "name=sweep")
    cli("resume", SWEEP, "seed=2")
    assert list(jobs()) == ["seed=0", "seed=1", "seed=2"]
