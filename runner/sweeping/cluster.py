"""Cancels the jobs that submitit runs, or leaves them to be requeued."""

import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omegaconf import DictConfig

from runner.errors import Interrupted
from runner.storage.directory import wait_for_lock
from runner.sweeping.stop_mark import STOP_MARK, stop_signal

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 60
_SECONDS_FOR_SLURM = 600


def tasks_of(launcher: DictConfig) -> int:
    """Returns how many processes the launcher starts for one job."""
    return (launcher.get("nodes") or 1) * (launcher.get("tasks_per_node") or 1)


@contextmanager
def cancelling(launcher: DictConfig, directory: Path, jobs: Iterable[Path]) -> Iterator[None]:
    """If the block is interrupted, running jobs save and stop, and waiting ones never start."""
    folder = Path(launcher.submitit_folder.partition("%")[0])
    # A folder outside the sweep's may hold other sweeps' jobs. There the stop mark alone ends ours.
    can_cancel = launcher._target_.endswith("SlurmLauncher") and folder.resolve().is_relative_to(directory.resolve())
    others = _submitted(folder) if can_cancel else set()
    try:
        yield
    except (KeyboardInterrupt, Interrupted) as error:
        (directory / STOP_MARK).write_text(str(getattr(error, "signal", signal.SIGINT.value)))
        log.info("Cancelling the jobs, which save first. Ctrl-C again does not wait for them.")
        if ids := sorted(_submitted(folder) - others) if can_cancel else []:
            # The waiting ones go first, or they would start where the running ones end.
            _cancel(["--state=PENDING", *ids])
        deadline = time.monotonic() + _SECONDS_TO_SAVE
        for job in jobs:
            wait_for_lock(job, deadline - time.monotonic())
        if ids:
            _cancel(ids)
        raise


def _submitted(folder: Path) -> set[str]:
    """Returns the ids of the Slurm jobs and arrays that submitit has files for, since Hydra does not tell them."""
    return {found.group() for file in folder.rglob("*_submitted.pkl") if (found := re.match(r"\d+", file.name))}


def _cancel(arguments: list[str]) -> None:
    with suppress(OSError):  # The stop mark still ends each job as it starts.
        subprocess.run(["scancel", "--quiet", *arguments], check=False)


def await_requeue(received: int, directory: Path) -> None:
    """Leaves a job that has saved after a signal to be requeued. It returns only if the sweep itself sent the signal.

    submitit would take a result for the job's end. Pre-emption sends SIGTERM, and perhaps later the warning signal, on
    which submitit requeues. And Slurm requeues a pre-empted job only if it had to end it.
    """
    if stop_signal(directory):
        return
    warning = getattr(signal, f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}")
    if received == warning:
        signal.raise_signal(warning)  # submitit's handler ends task 0, and lets the others pass.
    deadline = time.monotonic() + (_SECONDS_FOR_SLURM if "SUBMITIT_LOCAL_JOB_ID" not in os.environ else 5)
    while time.monotonic() < deadline:
        if stop_signal(directory):
            return
        time.sleep(0.25)
    sys.exit(128 + received)
