"""Runs batches of a sweep's jobs through the configured Hydra launcher."""

import logging
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from runner.config.overrides import quoted
from runner.errors import Interrupted, RunError, UserError, describe, explained
from runner.jobs.callbacks import JobCallbacks
from runner.jobs.job import Job, Membership, Outcome
from runner.jobs.start import run_job
from runner.launch.ranks import is_rank
from runner.launch.slurm import tasks_as_ranks
from runner.machine import available_cores, exit_with_parent
from runner.reports.dashboard import refresh_dashboard
from runner.status import Status
from runner.storage.directory import RunDirectory
from runner.storage.records import Summary
from runner.sweeping import cluster, side_by_side
from runner.sweeping.plan import Plan
from runner.sweeping.stop_mark import become_worker, obeying_stop_mark, stop_signal, stopping_gently
from runner.terminal import figure, logging_to_terminal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """A job to launch."""

    job: Job
    overrides: Sequence[str]  # Hydra's launchers and callbacks compose the job's config again from these.
    number: int = 0  # in the progress lines


class Launcher:
    def __init__(self, plan: Plan, most_runs: int, one_thread: bool) -> None:
        """With `one_thread`, it replaces the configured launcher by one that runs a job on each core."""
        self._config, self._directory, self._most_runs = plan.config, plan.directory, most_runs
        self.one_thread = one_thread
        if one_thread and (count := side_by_side.spread_over_cores(plan, most_runs)) > 1:
            log.info(f"Its jobs are small, so {count} run at once, on one thread each.")
        self._settings = plan.config.hydra.launcher
        self.tasks = cluster.tasks_of(self._settings)
        # This follows from the whole plan and not from what is left, so a repeated sweep gives a job as many threads.
        self.parallel = min(_parallel_jobs(self._settings), max(1, most_runs))
        self.context = HydraContext(plan.composer.hydra.config_loader, JobCallbacks(plan.config))
        self._pooled = "joblib" in self._settings._target_.lower() and self.parallel > 1
        self._launched = 0

    def launch(self, orders: dict[str, Order]) -> dict[str, Outcome]:
        """Runs the jobs, which are given by the names of their folders, and waits for them."""
        function = _JobFunction(orders, self._most_runs, os.getpid(), requeues="submitit" in self._settings._target_)
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=self.context, task_function=function, config=self._config
        )
        if self._pooled:  # A worker that has no job yet must end with the sweep too.
            launcher.joblib |= {"initializer": exit_with_parent, "initargs": (os.getpid(),)}  # type: ignore[attr-defined]
        overrides = [
            [*order.overrides, f"hydra.sweep.dir={quoted(str(self._directory))}", f"hydra.sweep.subdir={quoted(name)}"]
            for name, order in orders.items()
        ]
        first, self._launched = self._launched, self._launched + len(orders)
        try:
            with ExitStack() as stack:
                received = stack.enter_context(stopping_gently(self._directory, self._pooled))
                if function.requeues:
                    folders = [order.job.directory for order in orders.values()]
                    stack.enter_context(cluster.cancelling(self._settings, self._directory, folders))
                results = launcher.launch(overrides, initial_job_idx=first)
        except Exception as error:
            if explained(error) is not error or isinstance(error, UserError):
                raise
            raise RunError(
                f"The launcher lost a job ({describe(error).strip()[:1000]}). Repeat the command to finish the sweep."
            ) from error
        # The signal that the sweep got wins over the SIGTERM with which the stop mark passed it on.
        return {
            name: replace(result.return_value, signal=max(received, default=result.return_value.signal))
            for name, result in zip(orders, results, strict=True)
        }

    def close(self) -> None:
        """Ends joblib's workers, which would otherwise keep their GPU memory for minutes."""
        if self._pooled and self._launched:
            from joblib.externals.loky import get_reusable_executor

            get_reusable_executor(reuse=True).shutdown(wait=True)


def _parallel_jobs(launcher: DictConfig) -> int:
    if launcher._target_.endswith("LocalLauncher"):  # submitit's local launcher starts all its jobs at once.
        return available_cores()
    count = launcher.get("n_jobs") or 1
    return count if count > 0 else max(1, available_cores() + 1 + count)


@dataclass
class _JobFunction:
    """Hydra's task function. Launchers pickle it, and call it in whichever process they like."""

    orders: dict[str, Order]
    most_runs: int
    coordinator: int  # the id of the sweep's own process
    requeues: bool

    def __call__(self, config: DictConfig) -> Outcome:
        order = self.orders[HydraConfig.get().sweep.subdir]
        job, sweep = order.job, order.job.sweep
        assert sweep is not None
        elsewhere, count = os.getpid() != self.coordinator, f"[{order.number}/{max(self.most_runs, order.number)}]"
        with ExitStack() as stack:
            if self.requeues:
                stack.enter_context(tasks_as_ranks(lambda: job.directory))
            elif elsewhere:
                become_worker()
            stack.enter_context(logging_to_terminal(__name__ if sweep.one_thread else "runner"))
            if elsewhere:
                stack.enter_context(obeying_stop_mark(sweep.directory))
                if number := stop_signal(sweep.directory):
                    return Outcome(job.directory, Summary(Status.INTERRUPTED), number, trained=False)
            if sweep.parallel > 1 and not is_rank():
                job = replace(job, sweep=replace(sweep, slot=stack.enter_context(free_slot(sweep))))
            log.info(f"{count} {job.directory.name}")
            outcome = attempt(job)
            log.info(f"{count} {_ending(outcome, sweep)}")
            if not outcome.signal:
                refresh_dashboard(sweep.directory)
        if self.requeues and outcome.status == Status.INTERRUPTED:
            cluster.await_requeue(outcome.signal, sweep.directory)
        elif self.requeues:  # A signal came too late to matter to this job, and was not meant for the sweep.
            outcome = replace(outcome, signal=0)
        if outcome.signal and not elsewhere:
            raise Interrupted(outcome.signal)
        return outcome


def _ending(outcome: Outcome, sweep: Membership) -> str:
    """Returns a few words on how a job ended."""
    if sweep.cut and outcome.status == Status.PAUSED and (cut := RunDirectory(outcome.directory).meta().cut):
        return f"paused at its cut, with {figure(cut.value)}"
    if outcome.status == Status.FINISHED and (best := outcome.summary.best):
        return f"finished, {best.metric} {figure(outcome.summary.metrics.get(best.metric))}"
    return outcome.status


def attempt(job: Job) -> Outcome:
    """Runs the job, and turns an exception into a failed outcome, so that the sweep goes on."""
    try:
        return run_job(job)
    except Exception as error:
        if type(error).__module__.startswith("submitit"):  # This is how it ends a job that it will not requeue.
            raise
        known = isinstance(explained(error), UserError | RunError) and os.environ.get("HYDRA_FULL_ERROR") != "1"
        log.error(f"{job.directory.name} failed: {describe(error) if known else traceback.format_exc()}")
        return Outcome(job.directory, Summary(Status.FAILED, error=describe(error)))


@contextmanager
def free_slot(sweep: Membership) -> Iterator[int]:
    """Holds the lowest number that no running job holds. It decides which GPU the job gets."""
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
