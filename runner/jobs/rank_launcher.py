"""Starts a job's local ranks with torch's elastic launcher, and waits for them."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from runner.errors import Interrupted, RunError, UserError, describe
from runner.jobs.job import Job, Outcome
from runner.signals import handling
from runner.status import Status
from runner.storage.directory import RunDirectory

_RANK_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from runner import machine; machine.exit_with_parent(int(sys.argv[2])); machine.collect_garbage_seldom(); "
    "from runner.jobs.ranks import serve; serve(sys.argv[1])"
)


def launch_ranks(job: Job) -> Outcome:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    count = job.config.trainer.processes
    if job.config.trainer.device != "cpu" and 0 < torch.cuda.device_count() < count:
        raise UserError(f"trainer.processes={count}, but there are only {torch.cuda.device_count()} GPU(s).")
    job = replace(job, config=job.config.with_values({"restart": False}))  # the old run is set aside already
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # the ranks' own errors say more
    with tempfile.TemporaryDirectory(prefix="runner-ranks-") as name, handling(relay := _Relay(Path(name))):
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(job))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            logs_specs=DefaultLogsSpecs(log_dir=str(folder / "logs")),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        failures: list[BaseException] = []

        def supervise() -> None:
            try:
                elastic_launch(config, sys.executable)("-P", "-c", _RANK_PROGRAM, name, str(os.getpid()), *paths)
            except BaseException as error:
                failures.append(error)

        # Off the main thread the launcher installs no signal handlers. Its own would kill the ranks
        # after thirty seconds, saved or not.
        thread = threading.Thread(target=supervise, daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(0.1)
        if not failures:
            return pickle.loads((folder / "outcome").read_bytes())
        if not isinstance(failures[0], ChildFailedError):
            raise failures[0]
        raise _first_failure(job, folder, failures[0], relay.last_signal)


def _first_failure(job: Job, folder: Path, failed: Any, stop: int) -> BaseException:
    """The cause, not the lost connections that the other ranks then report."""
    errors = sorted(folder.glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
    killed = [
        (rank, f.signal_name())
        for rank, f in failed.failures.items()
        if f.exitcode < 0 and f.exitcode != -signal.SIGTERM
    ]
    if stop and not errors:  # it came before the ranks were ready for it
        return Interrupted(stop)
    error: BaseException
    # The launcher itself kills a rank that is still busy thirty seconds after another has failed.
    if errors and (not killed or time.time() - errors[0].stat().st_mtime > 25):
        error = pickle.loads(errors[0].read_bytes())
    else:
        rank, cause = killed[0] if killed else (failed.get_first_failure()[0], "an early exit")
        error = RunError(f"Rank {rank} was ended by {cause}, so all ranks stopped. Repeat the command to resume.")
    run = RunDirectory(job.directory)
    if (
        run.holds_run()
        and run.summary()["status"] in (Status.RUNNING, Status.FAILED)
        and not isinstance(error, UserError)
    ):
        with suppress(OSError):
            run.write_summary(run.summary() | {"status": Status.FAILED, "error": describe(error)})
    return error


class _Relay:
    """Passes signals on to the ranks, which are in sessions of their own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.last_signal = 0

    def __call__(self, number: int) -> None:
        if number == signal.SIGINT == self.last_signal:
            os._exit(128 + number)  # the ranks end with their parent
        self.last_signal = number
        (self._folder / "signal").write_text(str(number))
        for file in self._folder.glob("pid-*"):
            with suppress(ProcessLookupError):
                os.kill(int(file.name.removeprefix("pid-")), number)
