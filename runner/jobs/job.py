"""A training job, and how it ended."""

import os
import time
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from runner.config.schema import Config
from runner.config.tree import Settings
from runner.status import Status
from runner.storage.occupancy import REPLAYS
from runner.storage.records import Origin, Rounds, Summary, Tuning
from runner.text import file_stem


@dataclass(frozen=True)
class Membership:
    """A job's place in a sweep."""

    directory: Path
    arm: str  # what varies, without the seed
    role: str  # run, trial or final
    invocation: str  # jobs of one invocation share the data that they read
    parallel: int = 1  # jobs that run on this machine at once
    one_thread: bool = False  # for a new run, whatever its part of the cores is
    slot: int = 0  # which of those this one is
    untuned: Settings = field(default_factory=dict)  # the arm's own value of each key that tuning has set
    rounds: Rounds | None = None
    tuning: Tuning | None = None
    method: str = ""  # the strategy's own sentences for the report
    cut: Fraction | None = None  # a trial pauses at this fraction of its steps, and is scored there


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
    defaults_revision: int | None = None  # of the built-in files that the config was composed from, if not today's
    trust: bool = False  # whether the settings that a fork's first steps had may name the user's code
    followers: list["Job"] = field(default_factory=list)  # shorter jobs, which it takes their first steps for

    def replay_folder(self, origin: Origin) -> Path:
        """Returns where a fork's past lies until the fork has started. The branches of a sweep share it."""
        return (self.sweep.directory if self.sweep else self.directory) / REPLAYS / file_stem(origin.digest)

    @property
    def invocation(self) -> str | None:
        return self.sweep.invocation if self.sweep else None

    @property
    def slot(self) -> int:
        return self.sweep.slot if self.sweep else 0


@dataclass(frozen=True)
class Outcome:
    directory: Path
    summary: Summary
    signal: int = 0  # a signal that arrived, even if too late to interrupt this job
    trained: bool = True

    @property
    def status(self) -> Status:
        return self.summary.status

    @property
    def exit_code(self) -> int:
        if self.status == Status.INTERRUPTED:
            return 128 + self.signal
        return int(self.status in (Status.DIVERGED, Status.FAILED))
