"""A search proposes trials within its space, learns from their scores, and continues from the trials that it saved."""

import copy
from unittest import mock

import optuna
import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.config.compose import Composer
from runner.sweeping.optuna_study import OptunaStudy
from runner.training import loop
from support import TINY, cli, refused
from support.data import write_files
from support.sweeps import SWEEP, jobs, manifest

SMALL = (*TINY[:2], "model=mlp", "trainer.epochs=1", "trainer.steps_per_epoch=2", "data.batch_size=16")
SMALL += ("model.widths=[8]", "data.eval_subset=50")
GUIDED = ("sweeps=search", "hydra.sweeper.sampler.n_startup_trials=2", "monitor.metric=loss")
TPE = {"_target_": "optuna.samplers.TPESampler", "n_startup_trials": 5}


def search(*arguments, name="sweep", code=0):
    """Runs the command, and returns how many steps it took."""
    with mock.patch.object(loop, "take_step", wraps=loop.take_step) as take_step:
        cli(*SMALL, *arguments, f"name={name}", code=code)
    return take_step.call_count


def trials(name="sweep"):
    return manifest(f"outputs/{name}")["search_trials"]


def study_of(value, sampler=TPE, minimize=False, key="x"):
    return OptunaStudy({key: OverridesParser.create().parse_override(f"{key}={value}")}, sampler, minimize)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("choice(sgd,adamw)", {"sgd", "adamw"}),
        ("null,1,'a,b',[4,8]", {"null", "1", "'a,b'", "[4,8]"}),
        ("int(interval(2,4))", {"2", "3", "4"}),
        ("tag(log,int(interval(1,3)))", {"1", "2", "3"}),
        ("range(16,64,16)", {"16", "32", "48", "64"}),
        ("range(0,1,0.5)", {"0.0", "0.5", "1.0"}),
        ("range(3,0,-1)", {"3", "2", "1"}),
        ("shuffle(range(1,4))", {"1", "2", "3"}),
    ],
)
def test_a_discrete_axis_gives_exactly_its_values(value, expected):
    study = study_of(value)
    proposed = [study.ask(number)[1] for number in range(60)]
    assert {line for values in proposed for line in study.overrides(values)} == {f"x={text}" for text in expected}
    assert all(map(study.covers, proposed)) and not study.covers({"x": "2.5"}) and not study.covers({"y": "1"})


@pytest.mark.parametrize(("value", "fraction"), [("interval(0.01,100)", 0.01), ("tag(log,interval(0.01,100))", 0.5)])
def test_an_interval_is_drawn_on_its_scale(value, fraction):
    study = study_of(value, {"_target_": "optuna.samplers.RandomSampler"})
    drawn = [float(study.ask(number)[1]["x"]) for number in range(200)]
    assert min(drawn) >= 0.01 and max(drawn) <= 100
    assert sum(number < 1 for number in drawn) / 200 == pytest.approx(fraction, abs=0.1)


def test_the_seed_chooses_the_trials():
    first, unset, other = (study_of("interval(0,1)", TPE | {"seed": seed}).ask(0)[1] for seed in (0, None, 1))
    assert first == unset != other


@pytest.mark.parametrize("minimize", [True, False])
def test_saved_scores_lead_to_the_optimum_and_away_from_failures(minimize):
    study = study_of("interval(0,1)", minimize=minimize)
    for x in [step / 20 for step in range(21)]:
        study.tell(study.repeat({"x": str(x)}), None if x > 0.6 else -1 - abs(x - 0.3))
    assert study.best() == {"best_params": {"x": 0.3}, "best_value": 1 if minimize else -1}
    assert [float(study.ask(number)[1]["x"]) for number in range(3)] == pytest.approx([0.3] * 3, abs=0.15)


def test_a_choice_is_saved_without_its_credentials():
    study = study_of("'https://me:hunter2@a.example/x','https://me:hunter2@b.example/x'", key="data.root")
    _, values = study.ask(0)
    assert "hunter2" not in str(values) and study.covers(values) and "hunter2" in study.overrides(values)[0]


def test_a_search_survives_divergence_and_grows_into_the_unbroken_one():
    arguments = (*GUIDED, "lr_scale=tag(log,interval(0.01,1e30))", "hydra.sweeper.n_jobs=2")
    search(*arguments, "hydra.sweeper.n_trials=3")
    search(*arguments, "hydra.sweeper.n_trials=5")
    search(*arguments, "hydra.sweeper.n_trials=5", name="whole")
    assert trials() == trials("whole") and jobs().keys() == jobs("outputs/whole").keys() and len(jobs()) == 5
    assert {job.summary["status"] for job in jobs().values()} == {"finished", "diverged"}
    best = min(job.summary["best"]["value"] for job in jobs().values() if job.summary["status"] == "finished")
    assert yaml.safe_load((SWEEP / "optimization_results.yaml").read_text())["best_value"] == best


def test_a_search_that_was_paused_and_then_killed_equals_the_unbroken_one():
    arguments = (*GUIDED, "optimizer=choice(sgd,adamw)", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=2")
    assert search(*arguments, "trainer.stop_after_steps=1") == 2 and len(trials()) == 2

    class Killed(BaseException):
        pass

    real = loop.take_step

    def dying(*given):
        if len(trials()) == 4:
            raise Killed
        return real(*given)

    with mock.patch.object(loop, "take_step", dying), pytest.raises(Killed):
        search(*arguments)
    cli("resume", SWEEP)
    search(*arguments, name="whole")
    assert trials() == trials("whole")
    assert {name: job.rows for name, job in jobs().items()} == {
        name: job.rows for name, job in jobs("outputs/whole").items()
    }


def test_saved_trials_count_whatever_the_sampler_would_propose():
    search("sweeps=search", "hydra.sweeper.n_trials=2")
    before = trials()
    another = ("sweeps=search", "hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=7")
    assert search(*another, "hydra.sweeper.n_trials=3") == 2
    assert trials()[:2] == before and len(jobs()) == 3
    # None of them lies in this range.
    assert search(*another, "hydra.sweeper.n_trials=1", "lr_scale=interval(11,12)") == 2 and len(jobs()) == 4


def test_a_users_own_file_counts_repeated_trials_and_trains_them_once():
    write_files(
        {
            "own/sweeps/mine.yaml": "# @package _global_\ndefaults:\n  - override /hydra/sweeper: optuna\n"
            "  - override /hydra/sweeper/sampler: tpe\nhydra:\n  mode: MULTIRUN\n  sweeper:\n    direction: maximize\n"
            "    study_name: mine\n    storage: null\n    n_trials: 8\n    params:\n      optimizer: sgd,adamw\n"
        }
    )
    command = ("--config-dir", "own", "sweeps=mine")
    assert [search(*command), search(*command)] == [4, 0]
    assert len(trials()) == 8 and jobs().keys() == {"optimizer=sgd", "optimizer=adamw"}


def test_an_old_optuna_is_refused_with_what_to_uninstall(monkeypatch):
    monkeypatch.setattr(optuna, "__version__", "2.10.1")
    assert "uninstall -y hydra-optuna-sweeper" in refused("sweeps=search")


@pytest.mark.filterwarnings("ignore:(?s).*validated against ConfigStore")
def test_the_configs_of_hydras_plugin_do_not_get_in_the_way(monkeypatch):
    Composer()  # Hydra finds its plugins.
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", copy.deepcopy(store.repo))
    store.store(group="hydra/sweeper", name="optuna", node={"defaults": [{"sampler": "tpe"}], "_target_": "theirs"})
    store.store(group="hydra/sweeper/sampler", name="tpe", node={"theirs": 1})
    sweeper = Composer().compose(["hydra/sweeper=optuna"]).hydra.sweeper
    assert "_target_" not in sweeper and "theirs" not in sweeper.sampler
    assert store.load("hydra/sweeper/optuna.yaml").node._target_ == "theirs"
    assert "theirs" not in cli("sweeps=search", "hydra.searchpath=[file://.]", "--cfg", "hydra").out
