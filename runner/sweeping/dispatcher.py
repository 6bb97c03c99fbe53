"""Gives each of a strategy's trials its folder, skips those that are over, and has the others launched."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from msgspec import structs

from runner.config.tree import Settings, get
from runner.errors import Interrupted
from runner.jobs.followers import with_followers
from runner.jobs.fork import Fork
from runner.jobs.invocation import record_membership
from runner.jobs.job import Job, Membership, Outcome
from runner.jobs.resume_rules import decide_start
from runner.reports.dashboard import LiveDashboard
from runner.status import ENDED, Status
from runner.storage.directory import RunDirectory, claimed
from runner.storage.occupancy import require_room
from runner.storage.records import Rounds, SweepJob, Tuning
from runner.sweeping.launching import Launcher, Order, attempt
from runner.sweeping.manifest import Manifest
from runner.sweeping.plan import Plan, Point

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """A job as a strategy asks for it. The fields after `point` are those of the job's `Membership`."""

    point: Point
    role: str = "run"
    untuned: Settings = field(default_factory=dict)
    rounds: Rounds | None = None
    tuning: Tuning | None = None
    method: str = ""
    cut: Fraction | None = None
    fork: Fork | None = None  # Unlike the others, it says where the job starts.

    @classmethod
    def tuned_to(cls, plan: Plan, point: Point, values: Mapping[str, float]) -> "Trial":
        """Returns a tuning trial, which runs the job with these values in place of its own."""
        return cls(plan.variant(point, values), "trial", {key: get(point.config.settings, key) for key in values})

    @property
    def tuned(self) -> Settings:
        return {key: get(self.point.config.settings, key) for key in self.untuned}

    def on_seed(self, plan: Plan, seed: int) -> "Trial":
        return replace(self, point=plan.variant(self.point, {"seed": seed}))


class Dispatcher:
    def __init__(
        self, plan: Plan, manifest: Manifest, launcher: Launcher, arguments: Sequence[str], invocation: str
    ) -> None:
        self.manifest, self.failures = manifest, 0
        self._plan, self._launcher, self._arguments = plan, launcher, list(arguments)
        self._invocation, self._started = invocation, time.time()
        self.dashboard = LiveDashboard(plan.directory, plan.samples[0].config.settings)
        self._numbers: dict[str, int] = {}  # each job's number in the progress lines

    def run(
        self, trials: Sequence[Trial], superseding: Callable[[SweepJob], bool] = lambda job: False
    ) -> list[Outcome]:
        """Returns each trial's outcome. A study's other finals no longer count if `superseding` holds for them."""
        jobs = [self._job(trial) for trial in trials]
        # Every refusal comes before any compute, and before the manifest changes.
        starts = []
        for job, trial in zip(jobs, trials, strict=True):
            require_room(job.directory, "run")
            if trial.fork:
                trial.fork.check(job)
            ranks = max(self._launcher.tasks, job.config.trainer.processes)
            starts.append(decide_start(job.config, RunDirectory(job.directory), ranks))
        self.manifest.supersede(superseding)
        self.manifest.save()

        outcomes, orders = {}, {}
        for job, trial, start in zip(jobs, trials, starts, strict=True):
            name, run = job.directory.name, RunDirectory(job.directory)
            if trial.fork:
                with claimed(job.directory, restart=False):
                    trial.fork.plant(job)
            if start.over:
                outcomes[name] = attempt(job)
            elif trial.cut and start.resuming and not start.guarded and run.meta().cut:
                record_membership(job, run)
                outcomes[name] = Outcome(run.path, structs.replace(run.summary(), status=Status.PAUSED), trained=False)
            else:
                orders[name] = Order(job, trial.point.overrides)
        if outcomes:
            reached = max(map(self._number, outcomes))
            so_far = f" That makes {reached} so far." if reached > len(outcomes) else ""
            log.info(f"{len(outcomes)} job(s) are over already, and are skipped.{so_far}")
        if orders:
            self.dashboard.before_jobs(is_a_round=any(trial.rounds for trial in trials))
        outcomes |= self._launch(orders)
        for name, outcome in outcomes.items():
            if outcome.status == Status.FAILED:
                self.failures += 1
                self.manifest.jobs[name].error = outcome.summary.error
        self.manifest.save()
        if received := next((outcome.signal for outcome in outcomes.values() if outcome.signal), 0):
            raise Interrupted(received)
        return [outcomes[job.directory.name] for job in jobs]

    def _launch(self, orders: dict[str, Order]) -> dict[str, Outcome]:
        """Jobs that get their first steps from a longer one wait until all the others have run."""
        leading = {job.directory.name: job for job in with_followers([order.job for order in orders.values()])}
        first = {name: replace(order, job=leading[name]) for name, order in orders.items() if name in leading}
        outcomes: dict[str, Outcome] = {}
        for batch in (first, {name: order for name, order in orders.items() if name not in leading}):
            if batch and not any(outcome.signal for outcome in outcomes.values()):
                numbered = {name: replace(order, number=self._number(name)) for name, order in batch.items()}
                outcomes |= self._launcher.launch(numbered)
        followers = [RunDirectory(order.job.directory) for name, order in orders.items() if name not in leading]
        if shared := sum(run.meta().shared_steps for run in followers):
            log.info(f"The shorter jobs took {shared:,} step(s) over from the longest, and did not repeat them.")
        return outcomes

    def _number(self, name: str) -> int:
        """Jobs are numbered as they are skipped or launched, so that the number shows how much is left."""
        return self._numbers.setdefault(name, len(self._numbers) + 1)

    def prune(self, outcomes: Sequence[Outcome]) -> None:
        """Ends the trials that are still paused at their cut. If one is wanted after all, it starts anew."""
        for outcome in outcomes:
            run = RunDirectory(outcome.directory)
            if (summary := run.summary()).status not in ENDED:
                run.write_summary(structs.replace(summary, status=Status.PRUNED))
                self.discard([outcome])

    def discard(self, outcomes: Sequence[Outcome]) -> None:
        """Deletes the checkpoints of trials that have lost."""
        from runner.storage.checkpoints import Checkpoints

        for outcome in outcomes:
            if RunDirectory(outcome.directory).settings()["trainer"]["keep"] != "all":
                Checkpoints(outcome.directory).keep_only("none")

    def _job(self, trial: Trial) -> Job:
        point, directory, composer = trial.point, self._plan.directory, self._plan.composer
        name = self.manifest.place(point, trial.role, trial.tuned)
        # The sweep has already done what restart and redo_stale ask for.
        place = {"name": name, "output_root": str(directory), "restart": False, "redo_stale": False}
        membership = Membership(
            directory,
            point.arm,
            trial.role,
            self._invocation,
            parallel=self._launcher.parallel,
            one_thread=self._launcher.one_thread,
            untuned=trial.untuned,
            rounds=trial.rounds,
            tuning=trial.tuning,
            method=trial.method,
            cut=trial.cut,
        )
        return Job(
            point.config.with_values(place),
            directory / name,
            point.choices,
            self._arguments,
            sweep=membership,
            started=self._started,
            config_dirs=list(map(str, composer.config_dirs)),
            defaults_revision=composer.revision,
            trust=trial.fork is not None and trial.fork.past.trust,
        )
