"""The strategy that runs every combination of the axes once."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner.config.changes import ONE_TIME
from runner.config.overrides import key_of
from runner.config.trust import foreign_overrides
from runner.errors import UserError
from runner.status import ENDED
from runner.storage.directory import RunDirectory
from runner.sweeping.dispatcher import Dispatcher, Trial
from runner.sweeping.plan import Plan
from runner.sweeping.strategies.base import Strategy


class Grid(Strategy):
    name = "grid"

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.most_runs = len(plan.samples)

    def run(self, dispatcher: Dispatcher) -> None:
        dispatcher.run([Trial(point) for point in self.plan.samples])

    def finish_other_jobs(self, dispatcher: Dispatcher, only: list[Path] | None) -> None:
        """Finishes the jobs that other commands asked for, since `resume DIR seed=2,3` only adds to a grid.

        A typed command finishes `only` those that it set aside. It has no --trust, so they may name no new code.
        """
        plan, manifest, trials = self.plan, dispatcher.manifest, []
        present, typed = plan.samples[0].overrides, {line for point in plan.samples for line in point.overrides}
        one_time = [line for line in present if key_of(line) in ONE_TIME]
        for name, job in manifest.others().items():
            folder = plan.directory / name
            if job.role != "run" or RunDirectory(folder).summary().status in ENDED:
                continue
            if only is not None and (folder not in only or foreign_overrides(set(job.overrides) - typed)):
                continue
            varied = [line for line in job.overrides if key_of(line) in ("seed", *map(key_of, job.arm.split()))]
            # Today's overrides are tried first, because they may say where the data has moved.
            for overrides in ([*present, *varied], [*job.overrides, *one_time]):
                with suppress(UserError):
                    if manifest.holds(name, point := plan.point(overrides)):
                        trials.append(Trial(replace(point, arm=job.arm)))
                        break
        if trials:
            dispatcher.run(trials)
