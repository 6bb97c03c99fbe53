"""Runs batches of a sweep's jobs through the configured Hydra launcher."""

import logging
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fractions import Fraction

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from runner.config.overrides import quoted
from runner.config.tree import Settings, get
from runner.errors import Interrupted, RunError, UserError, describe, explained
from runner.jobs.callbacks import JobCallbacks
from runner.jobs.invocation import record_membership
from runner.jobs.job import Job, Membership, Outcome
from runner.jobs.resume_rules import decide_start
from runner.jobs.start import run_job
from runner.launch.ranks import is_rank
from runner.launch.slurm import tasks_as_ranks
from runner.machine import available_cores, exit_with_parent
from runner.status import ENDED, Status
from runner.storage.directory import RunDirectory
from runner.storage.occupancy import require_room
from runner.storage.records import Rounds, Summary, SweepJob
from runner.sweeping import cluster, side_by_side
from runner.sweeping.manifest import Manifest
from runner.sweeping.plan import Plan, Point
from runner.sweeping.stop_mark import become_worker, obeying_stop_mark, stop_signal, stopping_gently
from runner.terminal import figure, logging_to_terminal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """A job as a strategy asks for it."""

    point: Point
    role: str = "run"
    untuned: Settings = field(default_factory=dict)
    rounds: Rounds | None = None
    cut: Fraction | None = None


class Dispatcher:
    """Skips what is over, continues what is broken and starts the rest."""

    def __init__(
        self, plan: Plan, manifest: Manifest, arguments: Sequence[str], most_runs: int, invocation: str
    ) -> None:
        self.manifest, self.failures = manifest, 0
        self._plan, self._arguments, self._most_runs = plan, list(arguments), most_runs
        self._invocation, self._started = invocation, time.time()
        self._numbers: dict[str, int] = {}
        self._launched = 0
        self._pooled = False
        self._one_thread = manifest.sweep.side_by_side and side_by_side.suits(plan)
        if self._one_thread and (count := side_by_side.spread_over_cores(plan, most_runs)) > 1:
            log.info(f"Its jobs are small, so {count} run at once, on one thread each.")
        self._tasks = cluster.tasks_of(plan.config.hydra.launcher)
        self.context = HydraContext(plan.composer.hydra.config_loader, JobCallbacks(plan.config))

    def run(
        self, trials: Sequence[Trial], superseding: Callable[[SweepJob], bool] = lambda job: False
    ) -> list[Outcome]:
        """The earlier deciding jobs for which `superseding` holds no longer count, unless they are among these."""
        jobs = [self._job(trial) for trial in trials]
        # Every refusal comes before any compute, and before the manifest changes.
        for job in jobs:
            require_room(job.directory, "run")
        starts = [
            decide_start(job.config, RunDirectory(job.directory), max(self._tasks, job.config.trainer.processes))
            for job in jobs
        ]
        self.manifest.supersede(superseding)
        self.manifest.save()

        outcomes, waiting = {}, {}
        for job, trial, start in zip(jobs, trials, starts, strict=True):
            name, run = job.directory.name, RunDirectory(job.directory)
            self._numbers.setdefault(name, len(self._numbers) + 1)
            if start.over:
                outcomes[name] = _attempt(job)
            elif trial.cut and start.resuming and not start.guarded and "cut" in run.meta():
                record_membership(job, run)
                outcomes[name] = Outcome(job.directory, run.summary() | {"status": Status.PAUSED}, trained=False)
            else:
                waiting[name] = job, trial.point
        if outcomes:
            log.info(f"{len(outcomes)} job(s) are over already, and are skipped.")
        if waiting:
            outcomes |= self._launch(waiting)
        for name, outcome in outcomes.items():
            if outcome.status == Status.FAILED:
                self.failures += 1
                self.manifest.jobs[name].error = outcome.summary.error
        self.manifest.save()
        if stopped := next((outcome.signal for outcome in outcomes.values() if outcome.signal), 0):
            raise Interrupted(stopped)
        return [outcomes[job.directory.name] for job in jobs]

    def prune(self, outcomes: Sequence[Outcome]) -> None:
        """The trials that are still paused at their cut stay there. If one is wanted after all, it starts anew."""
        for outcome in outcomes:
            run = RunDirectory(outcome.directory)
            if (summary := run.summary())["status"] not in ENDED:
                run.write_summary(summary | {"status": Status.PRUNED})
                self.discard([outcome])

    def discard(self, outcomes: Sequence[Outcome]) -> None:
        """Deletes the checkpoints of trials that have lost."""
        from runner.storage.checkpoints import Checkpoints

        for outcome in outcomes:
            if RunDirectory(outcome.directory).settings()["trainer"]["keep"] != "all":
                Checkpoints(outcome.directory).keep_only("none")

    def close(self) -> None:
        """joblib keeps its workers, and their GPU memory, for minutes."""
        if self._pooled:
            from joblib.externals.loky import get_reusable_executor

            get_reusable_executor(reuse=True).shutdown(wait=True)

    def _job(self, trial: Trial) -> Job:
        point, directory = trial.point, self._plan.directory
        name = self.manifest.place(point, trial.role, {key: get(point.config.settings, key) for key in trial.untuned})
        done_by_the_sweep = {"restart": False, "redo_stale": False}
        config = point.config.with_values({"name": name, "output_root": str(directory)} | done_by_the_sweep)
        place = Membership(
            directory,
            point.arm,
            trial.role,
            self._invocation,
            one_thread=self._one_thread,
            untuned=trial.untuned,
            rounds=trial.rounds,
            cut=trial.cut,
        )
        return Job(
            config,
            directory / name,
            point.choices,
            self._arguments,
            [],
            place,
            started=self._started,
            config_dirs=list(map(str, self._plan.composer.config_dirs)),
            defaults_revision=self._plan.composer.revision,
        )

    def _launch(self, waiting: dict[str, tuple[Job, Point]]) -> dict[str, Outcome]:
        config = self._plan.config
        kind = config.hydra.launcher._target_
        # From the whole plan and not from what is left, so that a repeated sweep gives a job as many threads.
        parallel = min(_parallel_jobs(config), max(1, self._most_runs))
        self._pooled = "joblib" in kind.lower() and parallel > 1
        jobs = {name: _sharing(job, parallel) for name, (job, _) in waiting.items()}
        counts = {name: f"[{self._numbers[name]}/{max(self._most_runs, len(self._numbers))}]" for name in jobs}
        function = _JobFunction(jobs, counts, os.getpid(), "submitit" in kind)
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=self.context, task_function=function, config=config
        )
        if self._pooled:  # a worker that has no job yet must end with the sweep too
            launcher.joblib |= {"initializer": exit_with_parent, "initargs": (os.getpid(),)}  # type: ignore[attr-defined]
        overrides = [
            [
                *point.overrides,
                f"hydra.sweep.dir={quoted(str(self._plan.directory))}",
                f"hydra.sweep.subdir={quoted(name)}",
            ]
            for name, (_, point) in waiting.items()
        ]
        try:
            with ExitStack() as stack:
                received = stack.enter_context(stopping_gently(self._plan.directory, self._pooled))
                if function.requeues:
                    folders = [job.directory for job in jobs.values()]
                    stack.enter_context(cluster.cancelling(config.hydra.launcher, self._plan.directory, folders))
                results = launcher.launch(overrides, initial_job_idx=self._launched)
            self._launched += len(overrides)
        except Exception as error:
            if explained(error) is not error or isinstance(error, UserError):
                raise
            raise RunError(
                f"The launcher lost a job ({describe(error).strip()[:1000]}). Repeat the command to finish the sweep."
            ) from error
        outcomes = {name: result.return_value for name, result in zip(waiting, results, strict=True)}
        # The signal that the sweep got wins over the SIGTERM with which the stop mark passed it on.
        return {
            name: replace(outcome, signal=max(received, default=outcome.signal)) for name, outcome in outcomes.items()
        }


def _sharing(job: Job, parallel: int) -> Job:
    assert job.sweep is not None
    return replace(job, sweep=replace(job.sweep, parallel=parallel))


def _parallel_jobs(config: DictConfig) -> int:
    launcher = config.hydra.launcher
    if launcher._target_.endswith("LocalLauncher"):  # submitit's starts all its jobs at once
        return available_cores()
    count = launcher.get("n_jobs") or 1
    return count if count > 0 else max(1, available_cores() + 1 + count)


@dataclass
class _JobFunction:
    """Hydra's task function. Launchers pickle it, and call it in whichever process they like."""

    jobs: dict[str, Job]
    counts: dict[str, str]
    coordinator: int
    requeues: bool

    def __call__(self, config: DictConfig) -> Outcome:
        hydra = HydraConfig.get()
        job = self.jobs[hydra.sweep.subdir]
        assert job.sweep is not None
        elsewhere = os.getpid() != self.coordinator
        with ExitStack() as stack:
            if self.requeues:
                stack.enter_context(tasks_as_ranks(lambda: job.directory))
            elif elsewhere:
                become_worker()
            stack.enter_context(logging_to_terminal(__name__ if job.sweep.one_thread else "runner"))
            if elsewhere:
                stack.enter_context(obeying_stop_mark(job.sweep.directory))
                if number := stop_signal(job.sweep.directory):
                    return Outcome(job.directory, Summary(Status.INTERRUPTED), number, trained=False)
            if job.sweep.parallel > 1 and not is_rank():
                job = replace(job, sweep=replace(job.sweep, slot=stack.enter_context(_slot(job.sweep))))
            log.info(f"{self.counts[job.directory.name]} {job.directory.name}")
            outcome = _attempt(job)
            log.info(f"{self.counts[job.directory.name]} {_account(job, outcome)}")
        if self.requeues and outcome.status == Status.INTERRUPTED:
            cluster.await_requeue(outcome.signal, job.directory.parent)
        elif self.requeues:  # the signal came too late to matter to this job, and was not meant for the sweep
            outcome = replace(outcome, signal=0)
        if outcome.signal and not elsewhere:
            raise Interrupted(outcome.signal)
        return outcome


def _account(job: Job, outcome: Outcome) -> str:
    is_trial = job.sweep and job.sweep.cut
    if is_trial and outcome.status == Status.PAUSED and (cut := RunDirectory(job.directory).meta().get("cut")):
        return f"paused at its cut, with {figure(cut['value'])}"
    if outcome.status != Status.FINISHED:
        return outcome.status
    metric = outcome.summary["best"]["metric"]
    return f"finished, {metric} {figure(outcome.summary['metrics'].get(metric))}"


def _attempt(job: Job) -> Outcome:
    """A job's failure is its own: the sweep records it and goes on."""
    try:
        return run_job(job)
    except Exception as error:
        if type(error).__module__.startswith("submitit"):  # its handler's way to end a job that it will not requeue
            raise
        known = isinstance(explained(error), UserError | RunError) and os.environ.get("HYDRA_FULL_ERROR") != "1"
        log.error(f"{job.directory.name} failed: {describe(error) if known else traceback.format_exc()}")
        return Outcome(job.directory, Summary(Status.FAILED, error=describe(error)))


@contextmanager
def _slot(sweep: Membership) -> Iterator[int]:
    """The lowest number that no running job holds. It decides which GPU the job gets."""
    for slot in range(sweep.parallel):
        lock = FileLock(sweep.directory / f".slot-{slot}")
        with suppress(Timeout):
            lock.acquire(timeout=0)
            try:
                yield slot
            finally:
                lock.release()
            return
    yield 0
