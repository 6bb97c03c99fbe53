"""What a sweep refuses, counts and warns of before any job starts."""

from pathlib import Path

import pytest

from runner.config import builtin
from runner.errors import UserError
from support import TINY, cli, refused
from support.data import write_files
from support.sweeps import planned

BUILTIN = {
    "optimizers": ("grid", 15),
    "precision": ("grid", 9),
    "samplers": ("grid", 15),
    "seeds": ("grid", 5),
    "fair_optimizers": ("study", 60),
    "search": ("search", 20),
    "decide model=mlp,small_cnn": ("decide", 40),
    "study model=mlp,small_cnn": ("study", 104),
    "speedup optimizer=adamw,muon": ("speedup", 72),
    "search optimizer=choice(sgd,adamw,lion)": ("search", 20),
}


def own_sweep(text):
    write_files({"own/sweeps/mine.yaml": f"# @package _global_\n{text}\n"})
    return planned("sweeps=mine lr_scale=1 optimizer=sgd,adamw", "own")


def test_every_builtin_sweep_names_its_strategy_and_counts_its_jobs():
    assert {name.split()[0] for name in BUILTIN} == {file.stem for file in builtin.SWEEPS.iterdir()}
    for name, expected in BUILTIN.items():
        strategy = planned(f"sweeps={name}")
        assert ((strategy.name, strategy.most_runs), strategy.plan.warnings) == (expected, [])


def test_check_tries_a_sweep_and_passes_its_warnings_on():
    report = cli("check", *TINY, "sweeps=seeds", "trainer.amp=fp32,off", "seed=0,1", "--json").json
    assert (report["jobs"], [problem["level"] for problem in report["problems"]].count("warning")) == (2, 2)
    assert "10,000" in refused("check", "sweeps=seeds", "seed=range(10001)") and not Path("outputs").exists()


@pytest.mark.parametrize(
    ("text", "name", "count"),
    [
        ("", "grid", 2),
        ("defaults: [decide, _self_]\ndecide: {seeds: [3]}", "decide", 6),
        ("strategy: decide\ndecide: {seeds: [3, 6]}", "decide", 12),
        ("strategy: study\ntune: {lr_factors: [1, 2, 3]}\ndecide: {seeds: [2, 4]}", "study", 14),
        ("strategy: study\ntune: {trials: 4, space: {lr_scale: [0.5, 2]}, seeds: 2}", "study", 24),
    ],
)
def test_a_users_file_names_its_strategy(text, name, count):
    strategy = own_sweep(text)
    assert (strategy.name, strategy.most_runs) == (name, count)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("decide: {seeds: [3]}", "strategy: decide"),
        ("defaults: [decide]\ntune: {lr_factors: [1, 2]}", "strategy: study"),
        ("strategy: decid", "decide?"),
        ("strategy: decide", "`decide` section"),
        ("strategy: study", "`tune` section"),
        ("strategy: search", "hydra/sweeper=optuna"),
        ("strategy: study\ntune: {trials: 4, seeds: 2}", "tune.space"),
        ("strategy: study\ntune: {lr_factors: [1, 2]}", "`decide` section"),
        ("strategy: decide\ndecide: 3", "decide.seeds"),
    ],
)
def test_sections_that_do_not_fit_the_strategy_are_refused(text, named):
    with pytest.raises(UserError) as error:
        own_sweep(text)
    assert named in str(error.value)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("sweeps=decide", "optimizer=sgd,adamw"),
        ("sweeps=decide optimizer=sgd,adam seed=0,1", "decide.seeds"),
        ("sweeps=decide optimizer=sgd,adam decide.seeds=[1]", "decide.seeds"),
        ("sweeps=decide optimizer=sgd,adam +decide.margn=1", "decide.margin"),
        ("sweeps=decide optimizer=sgd,adam decide.baseline=adamw", "decide.baseline"),
        ("sweeps=decide optimizer=sgd,adam decide.margin=0.1,0.2", "decide.margin"),
        ("sweeps=decide monitor.metric=loss,top1", "monitor.metric"),
        ("sweeps=decide hydra/sweeper=optuna optimizer=sgd,adam", "hydra/sweeper"),
        ("sweeps=decide data=digits,fashion_mnist", "conditions"),
        ("sweeps=decide model=mlp,small_cnn decide.across=[model]", "conditions"),
        ("sweeps=decide optimizer=sgd,adam model=mlp,small_cnn decide.across=[modl]", "model?"),
        ("sweeps=speedup", "optimizer=sgd,adamw"),
        ("sweeps=speedup optimizer=sgd,adam trainer.epochs=1,2", "speedup.budgets"),
        ("sweeps=speedup optimizer=sgd,adam speedup.budgets=[1,2]", "speedup.budgets"),
        ("sweeps=speedup optimizer=sgd,adam monitor.patience=2", "monitor.patience"),
        ("sweeps=speedup optimizer=sgd,adam tune.space.trainer.epochs=[1,2]", "tune.space"),
        ("sweeps=samplers equal_steps=3", "equal_steps"),
        ("sweeps=search data=digits,fashion_mnist", "data set"),
        ("sweeps=study lr_scale=1,2", "tune.space"),
        ("sweeps=study +tune.seeds=3", "tune.seeds"),
        ("sweeps=study tune.space.lr_scale=[10,1]", "tune.space"),
        ("sweeps=study tune.space.optimizer.momentun=[0.5,1]", "optimizer.momentum"),
        ("sweeps=study tune.space.optimizer.momentum=[0.5,2]", "optimizer.momentum=1.8"),
        ("sweeps=fair_optimizers optimizer=sgd seed=0,1", "tune.seeds"),
        ("sweeps=fair_optimizers optimizer=sgd lr_scale=1,2", "tune.lr_factors"),
        ("sweeps=fair_optimizers tune.seeds=1", "tune.seeds=1"),
        ("sweeps=fair_optimizers tune.space.lr_scale=[1,2]", "tune.lr_factors"),
        ("lr_scale=interval(1,2)", "sweeps=search"),
        ("optimizer=sgd,adam name=${hydra:runtime.choices.optimizer}_s${seed}", "name="),
        ("sweeps=search task.label_smoothing=interval(0,2)", "task.label_smoothing=2"),
        ("sweeps=search trainer.ampp=choice(a,b)", "trainer.amp"),
        ("sweeps=search ++hydra.sweeper.custom_search_space=my.space", "hydra.sweeper.custom_search_space"),
        ("sweeps=search hydra.sweeper.n_trials=0", "hydra.sweeper.n_trials"),
        ("sweeps=search hydra.sweeper.n_jobs=many", "hydra.sweeper.n_jobs"),
        ("sweeps=search +hydra.sweeper.n_trails=3", "n_trails"),
        ("sweeps=search ++hydra.sweeper.storage=sqlite:///a.db", "hydra.sweeper.storage"),
        ("sweeps=search ++hydra.sweeper._target_=other.Sweeper", "hydra/sweeper=optuna"),
        ("sweeps=search hydra/sweeper/sampler=cmaes", "random, tpe"),
        ("sweeps=search hydra.sweeper.sampler._target_=optuna.samplers.CmaEsSampler", "hydra/sweeper/sampler=tpe"),
        ("sweeps=search +hydra.sweeper.sampler.sead=1", "sead"),
        ("sweeps=search hydra.sweeper.sampler.n_startup_trials=few", "hydra.sweeper.sampler"),
        ("sweeps=study tune.trials=100000000", "10,000"),
        ("sweeps=fair_optimizers optimizer=sgd tune.seeds=10001", "10,000"),
        ("sweeps=decide optimizer=sgd,adamw decide.seeds=[5,5001]", "10,000"),
        ("sweeps=search hydra.sweeper.n_trials=10001", "10,000"),
        ("seed=0,1 data.folds=5001", "10,000"),
    ],
)
def test_refused_before_anything_runs(arguments, named):
    assert named in refused("-m", *arguments.split()) and not Path("outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("optimizer=adam,adamw optimizer.weight_decay=0", ["optimizer=adam ", "optimizer=adamw"]),
        ("optimizer=sgd,adamw optimizer.lr=0.01", ["optimizer.lr", "sweeps=study"]),
        ("trainer.amp=fp32,off", ["trainer.amp=fp32", "trainer.amp=off"]),
        ("trainer.clip.threshold=1,2", ["threshold=1", "threshold=2"]),
        ("sweeps=search optimizer=adamw optimizer.weight_decay=interval(1,2)", ["0.05", "optimizer=adamw"]),
    ],
)
def test_unfair_or_pointless_arms_get_a_warning(arguments, named):
    assert any(all(part in warning for part in named) for warning in planned(arguments).plan.warnings)


def test_optimizers_whose_own_lrs_are_equal_get_no_warning():
    files = {f"own/optimizer/{name}.yaml": f"_target_: torch.optim.{name}\nlr: 0.01\n" for name in ("Adagrad", "Rprop")}
    write_files(files | {"own/experiment/mine.yaml": "# @package _global_\noptimizer: {lr: 0.1}\n"})
    assert planned("optimizer=Adagrad,Rprop", "own").plan.warnings == []
    assert "optimizer.lr" in planned("optimizer=Adagrad,Rprop experiment=mine", "own").plan.warnings[0]


def test_the_builtin_search_takes_in_the_optimizers_own_weight_decay():
    span = planned("sweeps=search optimizer=adamw").plan.axes.varied["optimizer.weight_decay"].value()
    assert (span.start, span.end) == (1e-5, 0.5)


def test_a_speedup_keeps_the_scheduler_that_an_optimizer_chooses():
    points = planned("sweeps=speedup optimizer=adamw,schedule_free experiment=fashion_mnist_fast").plan.samples
    assert [point.config.scheduler.name for point in points] == ["wsd", "constant"]


def test_a_study_says_what_it_cannot_tune_without_a_warning():
    result = cli("check", *TINY, "sweeps=study", "optimizer=adam", "--json")
    assert "optimizer.weight_decay" in result.err and "warning" not in [one["level"] for one in result.json["problems"]]


def test_names_and_values_may_interpolate():
    plan = planned(
        "seed=1,2 sampler=epoch_subset sampler.subset_seed=${seed} name=${hydra:runtime.choices.optimizer}_x"
    ).plan
    assert plan.directory == Path("outputs/sgd_x").absolute()
    assert [point.config.settings["sampler"]["subset_seed"] for point in plan.samples] == [1, 2]
