"""A training job, and how it ended."""

import os
import time
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from runner.config.released import NEW_DEFAULTS
from runner.config.schema import Config
from runner.config.tree import Settings
from runner.status import Status


@dataclass(frozen=True)
class Membership:
    """A job's place in a sweep."""

    directory: Path
    arm: str  # what varies, without the seed
    role: str  # run, trial or final
    invocation: str  # jobs of one invocation share the data that they read
    parallel: int = 1  # jobs that run on this machine at once
    one_thread: bool = False  # for a new run, whatever its share of the cores is
    slot: int = 0  # which of those this one is
    untuned: Settings = field(default_factory=dict)  # the arm's own value of each key that tuning has set
    rounds: Settings | None = None  # the looks, margin and baseline of a sweep that decides in rounds
    cut: Fraction | None = None  # a trial pauses at this share of its steps, and is scored there


@dataclass(frozen=True)
class Job:
    config: Config
    directory: Path
    choices: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sweep: Membership | None = None
    config_dirs: list[str] = field(default_factory=list)
    cwd: str = field(default_factory=os.getcwd)  # where the command was given
    started: float = field(default_factory=time.time)  # when the invocation began
    new_defaults: list[str] = field(default_factory=NEW_DEFAULTS.copy)  # those that the config was composed with

    @property
    def invocation(self) -> str | None:
        return self.sweep.invocation if self.sweep else None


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
        return (
            128 + self.signal
            if self.status == Status.INTERRUPTED
            else int(self.status in (Status.DIVERGED, Status.FAILED))
        )


def is_rank() -> bool:
    """Whether torch's elastic launcher started this process."""
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ
