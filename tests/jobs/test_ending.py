"""However and wherever a command with loader workers fails, it exits and leaves no process behind."""

import errno
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch

import runner
from runner.errors import RunError, UserError
from runner.loading.workers import Workers
from support import Process, SavedRun, alive, assert_same_run, cli, train, wait_for
from support.data import PHOTOS, photo_folder, write_files
from support.parts import own

PROBE = (*PHOTOS, "data.root=set", "trainer.probe=true", "data.augment=none")
WITH_WORKERS = (*PROBE, "data.workers=2", "name=run")


@pytest.fixture(autouse=True)
def _photos():
    photo_folder("set", [("train", 4), ("val", 2), ("test", 1)])


def processes_here():
    """Returns the ids of the processes that work in this test's folder, whoever their parent has become."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()) == Path.cwd() and alive(process.pid):
                found.append(process.pid)
    return set(found)


@pytest.fixture
def nothing_is_left():
    Process("--version").wait()  # the first one starts the tests' own fork server, which stays
    before = processes_here()
    yield
    with suppress(AssertionError):
        wait_for(lambda: processes_here() <= before, timeout=30)
    left = processes_here() - before
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


@pytest.mark.parametrize("augment", ["none", "basic"])
def test_a_probe_with_workers_equals_one_without(augment):
    base = (*PROBE, f"data.augment={augment}", "trainer.feature_cache_mb=0")
    assert_same_run(train("data.workers=2", base=base), train("data.workers=0", base=base, name="plain"))


def test_a_maker_that_comes_late_costs_the_running_stream_nothing():
    with closing(Workers(2)) as workers:
        first = workers.made(workers.add(abs), range(0, -30, -1))
        assert next(first) == 0
        assert list(workers.made(workers.add(str), range(3))) == ["0", "1", "2"]
        assert list(first) == list(range(1, 30))


def broken(*_, **__):
    raise ZeroDivisionError


STAGES = {
    "features": "runner.models.probe.Probe.features",
    "reading": "runner.data.photos.Photos.__getitem__",
    "set-up": "runner.storage.directory.RunDirectory.write_trained_images",
    "training": "runner.training.precision.Precision.step",
    "evaluation": "runner.tasks.classification.task.Classification.score",
    "saving": "runner.training.recorder.Recorder.save",
}


@pytest.mark.parametrize("stage", STAGES)
def test_python_gets_the_error_and_keeps_no_worker(stage):
    others = set(multiprocessing.active_children())
    with patch(STAGES[stage], broken), pytest.raises(ZeroDivisionError) as kept:  # a notebook keeps its frames too
        runner.train(*WITH_WORKERS, "data.augment=basic")
    assert set(multiprocessing.active_children()) <= others, kept


@pytest.mark.parametrize("stage", ["features", "reading"])
def test_no_command_keeps_a_worker(stage, monkeypatch):
    run, others = train("trainer.feature_cache_mb=0", base=PROBE), set(multiprocessing.active_children())
    monkeypatch.setattr("runner.training.hardware.choose_workers", lambda *_: 2)
    for command in [("check", *WITH_WORKERS), ("eval", run.path), ("predict", run.path, "set/val")]:
        with patch(STAGES[stage], broken), pytest.raises(ZeroDivisionError) as kept:
            cli(*command)
        assert set(multiprocessing.active_children()) <= others, kept
    with patch(STAGES[stage], broken):
        cli("-m", *WITH_WORKERS, "seed=0,1", "name=sweep", code=1)
    assert set(multiprocessing.active_children()) <= others


# On a busy machine one worker is dead before the next is signalled. The pause makes that certain.
NEVER_CLOSES = """
import os, time
from runner.loading.workers import Workers

kill = os.kill
os.kill = lambda pid, number: (kill(pid, number), time.sleep(0.3))
workers = Workers(2)
batches = workers.made(workers.add(abs), range(99))
next(batches), next(batches)
1 / 0
"""


def test_a_script_that_never_closes_its_workers_exits_with_its_own_error_alone(nothing_is_left):
    write_files({"script.py": NEVER_CLOSES})
    ended = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=100)
    assert ended.returncode == 1
    assert ended.stderr.count("Traceback") == 1
    assert ended.stderr.endswith("ZeroDivisionError: division by zero\n")


def stall_in(target):
    def stalling(*_, **__):
        Path("stalled").touch()
        time.sleep(1000)

    patch(target, stalling).start()


@pytest.mark.parametrize(
    ("stage", "number"),
    [("reading", signal.SIGTERM), ("features", signal.SIGKILL), ("set-up", signal.SIGINT), ("reading", signal.SIGHUP)],
)
def test_a_signal_before_training_ends_all(stage, number, nothing_is_left):
    process = Process(*WITH_WORKERS, before=partial(stall_in, STAGES[stage]))
    process.until(Path("stalled").exists)
    os.kill(process.pid, number)
    assert process.wait(timeout=30) in (128 + number, -number)


def test_a_killed_run_takes_its_workers_and_wandbs_process_along(nothing_is_left):
    process = Process(*WITH_WORKERS, "data.augment=basic", "logger=wandb", before=partial(stall_in, STAGES["training"]))
    process.until(Path("stalled").exists)
    helpers = process.descendants()
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    wait_for(lambda: not any(map(alive, helpers)), timeout=30)
    assert len(helpers) >= 3


def local_error(_):
    class Local(Exception):
        pass

    raise Local("the true cause")


def fill_shared_memory(_):
    def refuse(*_):
        raise RuntimeError("unable to write to file </torch_12_34_0>: No space left on device (28)")

    torch.UntypedStorage._share_fd_cpu_ = refuse
    return torch.zeros(3)


@pytest.mark.parametrize(
    ("maker", "kind", "word"),
    [
        (local_error, Exception, "the true cause"),
        (fill_shared_memory, RunError, "--shm-size"),
        (lambda _: os._exit(3), RuntimeError, "DataLoader worker"),
        (sys.exit, RuntimeError, "DataLoader worker"),
    ],
)
def test_a_batch_that_never_comes_is_an_error(maker, kind, word):
    with closing(Workers(1)) as workers, pytest.raises(kind, match=word):
        next(workers.made(workers.add(maker), [1]))


def test_a_batch_that_cannot_be_pickled_is_refused():
    with closing(Workers(1)) as workers:
        assert isinstance(next(workers.made(workers.add(lambda _: lambda: None), [1])), UserError)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from torch's half-built loader
def test_workers_that_started_end_when_the_next_one_cannot():
    others, fork = set(multiprocessing.active_children()), os.fork

    def fork_twice():
        if len(set(multiprocessing.active_children()) - others) == 2:
            raise OSError(errno.EAGAIN, "Resource temporarily unavailable")
        return fork()

    with patch.object(os, "fork", fork_twice), pytest.raises(RunError, match=r"data\.workers"):
        runner.train(*WITH_WORKERS, "data.workers=3")
    assert set(multiprocessing.active_children()) <= others
    gc.collect()  # torch's half-built iterator raises as it is freed, which must not happen within a later test


def test_a_failed_rank_takes_every_ranks_workers_along(nothing_is_left):
    Path("fail-rank-1").touch()
    Process(*own(), "trainer.processes=2", "data.workers=1", "trainer.channels_last=false", "name=run").finish(1)
    assert SavedRun(Path("outputs/run")).summary["status"] == "failed"


@pytest.mark.parametrize(
    "arguments", [["trainer.processes=2"], ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1"]]
)
def test_helpers_that_are_still_starting_end_with_their_killed_parent(arguments, nothing_is_left, cold_starts):
    Path("slow").touch()
    process = Process(*own(), *arguments, "trainer.epochs=99", "name=run")
    try:
        process.until(lambda: len(process.descendants()) >= (3 if "-m" in arguments else 2))
    finally:
        os.kill(process.pid, signal.SIGKILL)
    process.wait()
