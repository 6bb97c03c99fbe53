import os
import pkgutil
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from runner.config.compose import Composer
from runner.config.overrides import prepare
from runner.jobs.single import make_job
from runner.setup.data import load_data
from runner.setup.experiment import build_experiment
from runner.setup.resolve import resolve
from runner.tasks.classification.task import Classification
from runner.training.hardware import Placement
from runner.training.precision import Precision
from runner.training.unused import has_unused_parameters
from runner.training.world import World
from support import (
    ROOT,
    TINY,
    TINY_DETECTOR,
    Process,
    SavedRun,
    alive,
    assert_same_run,
    assert_same_weights,
    cli,
    rows_logged,
    train,
    wait_for,
)
from support.forking import ForkedPython
from support.parts import own

RUN = Path("outputs/run")


def test_two_ranks_equal_one_and_continue_on_one():
    overrides = (
        *own(noisy=True),
        "trainer.log_every_steps=1",
        "trainer.accumulate=2",
        "trainer.epochs=3",
        "trainer=fp16",
        "trainer.initial_loss_scale=8",
    )
    one = train(base=overrides, name="one")
    two = train("trainer.processes=2", "trainer.stop_after_steps=9", "logger=wandb", base=overrides)
    assert len(list(RUN.glob("wandb/offline-run-*"))) == 1 and two.meta["ranks"] == 2
    assert two.column("train/loss") == pytest.approx(one.column("train/loss")[:9], abs=1e-3)
    train(base=overrides)
    assert two.column("step") == one.column("step")
    assert_same_weights(two.weights, one.weights, atol=1e-3)


def test_in_fp32_ranks_agree_closely_and_score_the_same():
    runs = [
        train(f"trainer.processes={ranks}", "data.test={_target_:support.parts.Points,size:2}", base=own(), name=ranks)
        for ranks in (1, 2, 3)
    ]
    for run in runs[1:]:
        assert_same_weights(run.weights, runs[0].weights, atol=1e-5)
        assert run.column("val/top1") == runs[0].column("val/top1") and run.column("test/top1") == runs[0].column(
            "test/top1"
        )
        alone = cli("eval", run.path, "--trust", "--json").json
        assert alone["images"] == 101 and alone["metrics"] == run.summary["best"]["metrics"]


def test_a_detector_scores_on_ranks_what_it_scores_alone():
    train("trainer.max_steps=1", base=TINY_DETECTOR, name="first")  # Ranks forked after scoring must still score.
    run = train("trainer.processes=2", "trainer.epochs=2", "model.options.box_score_thresh=0", base=TINY_DETECTOR)
    assert cli("eval", run.path, "--json").json["metrics"] == run.summary["best"]["metrics"]


def test_three_ranks_resume_exactly():
    overrides = (*TINY, "trainer.processes=3", "data.batch_size=12", "model.dropout=0.2", "trainer.ema_decay=0.9")
    train("trainer.stop_after_steps=3", base=overrides)
    assert_same_run(train(base=overrides), train(base=overrides, name="whole"))


def test_a_failure_on_one_rank_ends_all_and_is_the_one_shown(cold_starts):
    Path("fail-rank-1").touch()
    run = train("trainer.processes=2", base=own(), code=1)
    assert "Rank 1 failed" in run.text and "broken on purpose" in run.summary["error"]


def test_a_signal_stops_a_sweep_of_distributed_jobs():
    arguments = ("-m", *own(), "trainer.processes=2", "seed=0,1", "trainer.epochs=30", "name=run")
    Path("slow").touch()
    process = Process(*arguments)
    process.until(lambda: rows_logged(RUN / "seed=0"))
    helpers = process.descendants()
    os.kill(process.pid, signal.SIGTERM)
    process.finish(128 + signal.SIGTERM)
    wait_for(lambda: not any(map(alive, helpers)), timeout=3)
    assert SavedRun(RUN / "seed=0").summary["status"] == "interrupted" and not (RUN / "seed=1").exists()


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def as_rank(rank, late):
    """The late rank's signal arrives once the run has saved, and the other's in its first evaluation."""
    os.environ["RANK"] = str(rank)
    name = "runner.jobs.ranks.leave_world" if late else "runner.jobs.scoring.Scorer.validate"
    real = pkgutil.resolve_name(name)
    pytest.MonkeyPatch().setattr(name, lambda *given: signal.raise_signal(signal.SIGUSR1) or real(*given))


@pytest.mark.parametrize("late", [0, 1])
def test_a_signal_that_reaches_one_rank_late_fails_no_other(monkeypatch, late):
    for name, value in {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}.items():
        monkeypatch.setenv(name, str(value))
    arguments = (*own(), "name=run")
    ranks = [Process(*arguments, before=partial(as_rank, rank, rank == late)) for rank in (0, 1)]
    for rank in ranks:
        assert "Traceback" not in rank.finish(128 + signal.SIGUSR1)
    run = SavedRun(RUN)
    assert run.summary["status"] == "interrupted" and run.checkpoint()["step"] == 4


def test_two_nodes_survive_a_killed_worker():
    arguments = (*own(noisy=True), "trainer.epochs=5", "trainer.log_every_steps=1")
    port = free_port()
    Path("slow").touch()
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=3",
        "--local-addr=127.0.0.1",
    ]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    with Path("agents.log").open("w") as log:
        agents = [
            ForkedPython(
                [*launcher, f"--rdzv-conf=is_host={1 - node}", ROOT / "run.py", *arguments], stdout=log, stderr=log
            )
            for node in range(2)
        ]
    try:
        wait_for(
            lambda: any(rows_logged(path) >= 6 for path in Path("outputs").glob("*")) or agents[1].poll() is not None
        )
        (worker,) = Path(f"/proc/{agents[1].pid}/task/{agents[1].pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)
        Path("slow").unlink()
        assert [agent.wait(200) for agent in agents] == [0, 0], Path("agents.log").read_text()
    finally:
        for agent in agents:
            agent.terminate()
    (path,) = Path("outputs").iterdir()  # unnamed, and still one directory
    assert SavedRun(path).meta["resumes"]
    assert_same_run(SavedRun(path), train("trainer.processes=2", base=arguments, name="whole"))


def test_a_compiled_run_loads_plain(monkeypatch):
    compiled, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: compiled.append(model) or real(model, backend="eager"))
    assert_same_weights(train("trainer.compile=true").weights, train(name="plain").weights)
    assert len(compiled) == 1


@pytest.mark.parametrize(
    ("overrides", "ranks", "searches"),
    [
        (TINY, 2, False),
        (TINY, 4, True),  # for the order of addition
        (TINY_DETECTOR, 2, True),
        ((*TINY_DETECTOR, "trainer.find_unused_parameters=false"), 2, False),
        ((*TINY, "model=timm", "model.name=test_resnet", "data.image_size=32", "param_groups.freeze=fc"), 2, False),
    ],
)
def test_ddp_searches_for_unused_parameters_only_where_it_must(monkeypatch, overrides, ranks, searches):
    asked = []
    monkeypatch.setattr(World, "replicate", lambda self, model, device, find: asked.append(find) or model)
    monkeypatch.setattr(World, "largest", lambda self, *values: values)
    config = make_job(
        composer := Composer(), composer.compose(prepare([o for o in overrides if "widths" not in o], False)), []
    ).config
    build_experiment(resolve(config, load_data, 1), Placement(torch.device("cpu"), World(0, ranks)))
    assert asked == [searches]


def test_a_parameter_outside_the_loss_is_found_and_the_model_is_left_alone():
    model, task = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), Classification(2, 0, 0, 0, None)
    rest = task, Precision("fp32", torch.device("cpu")), (torch.randn(4, 3), torch.zeros(4))
    assert not has_unused_parameters(model, *rest) and not model[0].running_mean.any()
    model.spare = nn.Parameter(torch.ones(1))
    assert has_unused_parameters(model, *rest)


def test_the_wait_for_other_ranks_is_a_setting():
    Path("stall-rank-0").touch()
    run = train("trainer.processes=2", "trainer.timeout_minutes=0.08", base=own(), code=1)
    assert "trainer.timeout_minutes" in run.text and "Traceback" not in run.text
