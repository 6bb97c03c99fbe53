"""What a stored run was trained with at each of its steps, and what it recorded there. It imports no torch."""

import copy
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from runner.config.changes import ONE_TIME
from runner.config.schema import Config
from runner.config.secrets import HIDDEN
from runner.config.tree import Settings, flatten, get, put, without
from runner.config.trust import foreign_code, require_trust
from runner.config.validate import validate
from runner.errors import UserError
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.directory import RunDirectory
from runner.storage.records import Meta
from runner.storage.upgrade import completed


@dataclass(frozen=True)
class Leg:
    """The steps that a run took with one set of settings, from the end of the leg before it."""

    settings: Settings
    ranks: int
    until: float  # the last of those steps; infinite for the run's present settings

    @property
    def config(self) -> Config:
        """The settings, checked. This imports the user's components."""
        return validate(without(self.settings, ONE_TIME))[0]


@dataclass(frozen=True)
class Past:
    """A run's record as it was when it was read. A run that is still training goes on without disturbing it."""

    path: Path
    meta: Meta
    legs: list[Leg]
    rows: list[Metrics]
    steps: int  # how many steps it is known to have taken
    diverged: bool  # whether it diverged in the last of them
    trust: bool = False

    @classmethod
    def of(cls, path: Path, trust: bool) -> "Past":
        """Reads the run. Its settings, of any step, may name the user's code only with `trust`."""
        past = cls.read(path)
        past.require_trust(trust)
        return replace(past, trust=trust)

    @classmethod
    def read(cls, path: Path) -> "Past":
        """Reads the run without changing a file. Nothing may be built from it before `require_trust`."""
        run = RunDirectory(path, read_only=True)
        if not run.holds_run():
            raise UserError(f"{path} holds no run.")
        summary, meta, settings = run.summary(), run.meta(), run.settings()
        legs = [Leg(settings, meta.ranks or settings["trainer"]["processes"], math.inf)]
        for former in reversed(meta.past):
            settings = copy.deepcopy(settings)
            for key, value in former.values.items():
                put(settings, key, value)
            legs.insert(0, Leg(completed(settings), former.ranks or legs[0].ranks, former.until))
        rows = run.rows()
        steps = max(summary.step, rows[-1]["step"] if rows else 0)
        return cls(path, meta, legs, rows, steps, summary.status == Status.DIVERGED).found_as_in(legs[-1].settings)

    def require_trust(self, trust: bool) -> None:
        require_trust(foreign_code([leg.settings for leg in self.legs]), self.path, trust, self.meta.cwd)

    def leg_after(self, step: int) -> Leg:
        """Returns the leg that took, or would take, the step after this one."""
        return next(leg for leg in self.legs if leg.until > step)

    def found_as_in(self, settings: Settings) -> "Past":
        """Returns the past with these settings' credentials, and with their paths in place of those that are gone."""
        legs = []
        for leg in self.legs:
            mended = copy.deepcopy(leg.settings)
            for key, value in flatten(leg.settings).items():
                is_gone = isinstance(value, str) and os.path.isabs(value) and not os.path.exists(value)
                if (is_gone or HIDDEN in str(value)) and get(settings, key):
                    put(mended, key, get(settings, key))
            legs.append(replace(leg, settings=mended))
        return replace(self, legs=legs)
