"""Each job of a sweep over budgets is held against its config run alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from runner.training.progress import Progress
from support import TINY, Process, assert_same_run, cli, train, trained
from support.formats import states_at_each_write
from support.parts import Net, own
from support.sweeps import SWEEP, jobs

WSD = ("scheduler=wsd", "scheduler.warmup_steps=1", "scheduler.decay_fraction=0.5", "data.eval_subset=20")
HARD = ("trainer.amp=fp16", "trainer.ema_decay=0.9", "task.mixup_alpha=0.5", "trainer.log_every_steps=3")
TWO = ("trainer.max_steps=6,9", "name=sweep")


def assert_each_is_as_alone(*settings, base=TINY):
    assert len(jobs()) > 1
    for name, job in jobs().items():
        make = trained if base is TINY else train
        alone = make(*settings, *name.split(","), name=name, base=base)
        assert_same_run(job, alone)
        for key in ("epochs", "max_steps"):
            assert job.checkpoint("best")["config"]["trainer"][key] == alone.checkpoint()["config"]["trainer"][key]


def test_common_steps_are_trained_once_and_timed_for_each(steps, monkeypatch):
    record = Progress.record

    def taking_a_minute(progress, result):
        progress.seconds["data"] += 60
        record(progress, result)

    settings = (*WSD, *HARD, "monitor.metric=val/loss", "monitor.mode=max")
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "record", taking_a_minute)
        text = cli("-m", *TINY, *settings, "trainer.epochs=1,2,4", "name=sweep").text
    assert "[1/3] trainer.epochs=4" in text and "[3/3] trainer.epochs=2" in text and "took 8 step" in text
    assert steps == [*range(1, 17), 4, 6, 7, 8]  # The first step of a decay still has the whole lr.
    assert [job.summary["perf"]["seconds"] // 60 for job in jobs().values()] == [4, 8, 16]
    assert jobs()["trainer.epochs=2"].summary["best"]["step"] == 4  # It lies in the common steps.
    assert_each_is_as_alone(*settings)


@pytest.mark.parametrize(
    ("more", "shared"),
    [
        ("scheduler.warmup_steps=null scheduler.warmup_fraction=0.34", 0),
        ("scheduler.decay_fraction=0 trainer.eval_every_steps=5", 5),
        ("monitor.patience=1 trainer.eval_every_steps=1 lr_scale=1e-9", 0),
    ],
)
def test_only_what_is_the_same_is_shared(more, shared):
    cli("-m", *TINY, *WSD, *more.split(), *TWO)
    assert jobs()["trainer.max_steps=6"].meta["shared_steps"] == shared
    assert_each_is_as_alone(*WSD, *more.split())


class Counting(Net):
    """It counts its passes in an attribute, which no checkpoint holds."""

    passes = 0

    def forward(self, images):
        self.passes += self.training
        return super().forward(images) * (1 + self.passes)


class Noisy(torch.optim.SGD):
    def __init__(self, params, lr, own_generator):
        super().__init__(params, lr)
        self.generator = torch.Generator() if own_generator else None

    def step(self):
        self.param_groups[0]["params"][0].grad += torch.rand((), generator=self.generator)
        super().step()


@pytest.mark.parametrize(
    ("more", "shared"),
    [
        ("optimizer=noisy", 4),
        ("optimizer=noisy optimizer.own_generator=true", 0),
        (f"model._target_={__name__}.Counting", 0),
    ],
)
def test_own_components_share_unless_they_keep_state_outside_the_checkpoint(more, shared):
    base = (*own(val=12), *WSD[:3], *more.split())
    Path("own/optimizer").mkdir()
    Path("own/optimizer/noisy.yaml").write_text(
        json.dumps({"_target_": f"{__name__}.Noisy", "lr": 0.1, "own_generator": False})
    )
    cli("-m", *base, *TWO)
    assert jobs()["trainer.max_steps=6"].meta["shared_steps"] == shared
    assert_each_is_as_alone(base=base)


def test_killed_while_it_hands_over_and_repeated():
    command = ("-m", *TINY, *WSD, *TWO)
    SWEEP.mkdir(parents=True)
    states = states_at_each_write(SWEEP, lambda: cli(*command))
    short = Path("trainer.max_steps=6")
    handing = [state for state in states if (state / short).exists() and not (state / short / "summary.json").exists()]
    assert len(handing) >= 6
    for state in [handing[-4], handing[-2], handing[-1], states[states.index(handing[-1]) + 2]]:
        shutil.rmtree(SWEEP)
        shutil.copytree(state, SWEEP)
        cli(*command)
        assert_each_is_as_alone(*WSD)


def test_side_by_side():
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    Process("-m", *TINY, *WSD, *TWO, "seed=0,1", *launcher).finish()
    assert [job.meta["shared_steps"] for job in jobs().values()] == [4, 0, 4, 0]
    assert_each_is_as_alone(*WSD)


def test_two_ranks():
    cli("-m", *TINY, *WSD, "trainer.processes=2", *TWO)
    job = jobs()["trainer.max_steps=6"]
    assert job.meta["shared_steps"] == 4
    assert_same_run(job, train(*WSD, "trainer.processes=2", "trainer.max_steps=6"))
