"""A training job, and the way into it."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.tree import Settings
from runner.jobs.resume_rules import admit
from runner.storage.directory import RunDirectory, claimed


@dataclass(frozen=True)
class Membership:
    """A job's place in a sweep."""

    directory: Path
    arm: str  # what varies, without the seed
    role: str  # run, trial or final
    invocation: str  # jobs of one invocation share the data that they read
    parallel: int = 1  # jobs that run on this machine at once
    slot: int = 0  # which of those this one is


@dataclass(frozen=True)
class Job:
    settings: Settings
    directory: Path
    choices: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sweep: Membership | None = None
    started: float = field(default_factory=time.time)  # when the invocation began


@dataclass(frozen=True)
class Outcome:
    directory: Path
    summary: dict[str, Any]
    signal: int = 0  # a signal that arrived, even if too late to interrupt this job
    trained: bool = True

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def exit_code(self) -> int:
        return 128 + self.signal if self.status == "interrupted" else int(self.status in ("diverged", "failed"))


def is_rank() -> bool:
    """Whether torch's elastic launcher started this process."""
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def run_job(job: Job) -> Outcome:
    """Trains a new run or continues an old one. torch is imported only once the job is admitted."""
    if is_rank():
        from runner.jobs.ranks import run_as_rank

        return run_as_rank(job)
    with claimed(job.directory, job.settings["restart"]):
        admission = admit(job.settings, RunDirectory(job.directory), job.settings["trainer"]["processes"])
        if job.settings["trainer"]["processes"] == 1 or admission.over:
            from runner.jobs.session import conduct

            return conduct(job, admission)
    from runner.jobs.ranks import launch_ranks

    return launch_ranks(job)
