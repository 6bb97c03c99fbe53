"""Trains a run for one invocation, and leaves its record in order however that ends."""

import gc
import hashlib
import logging
import math
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from runner.config.schema import Config
from runner.errors import Interrupted, RunError, UserError, allocator_said, describe, is_out_of_memory
from runner.jobs.invocation import record_invocation
from runner.jobs.job import Job, Outcome
from runner.jobs.restore import SetUp, revisit
from runner.jobs.resume_rules import Start
from runner.jobs.scoring import Scorer
from runner.jobs.sharing import Sharing
from runner.loggers.interface import Loggers
from runner.loggers.wandb_model import checkpoints_to_keep
from runner.setup.accumulation import advice_on_memory
from runner.setup.experiment import Experiment
from runner.setup.loggers import build_loggers
from runner.setup.state import build_torch_flags
from runner.status import Status
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory
from runner.storage.files import write_json
from runner.storage.records import Best, Summary, Trouble
from runner.terminal import collected_log
from runner.training import hardware, torch_flags
from runner.training.display import Display, progress_bar
from runner.training.divergence import account_of, diagnose
from runner.training.forecast import Forecast
from runner.training.hardware import Placement
from runner.training.loop import train
from runner.training.profiling import profiled
from runner.training.progress import Diverged
from runner.training.recorder import Recorder
from runner.training.state import TrainState
from runner.training.stopping import Stopper
from runner.training.trouble import Remedies, trouble_of
from runner.training.world import World

log = logging.getLogger(__name__)


class Session:
    """The caller holds the directory's lock on rank 0."""

    experiment: Experiment
    _stopper: Stopper
    _recorder: Recorder
    _scorer: Scorer

    def __init__(self, job: Job, start: Start, world: World | None = None) -> None:
        self._job, self._start, self._world = job, start, world or World()
        self._run = RunDirectory(job.directory)
        self._loggers = Loggers({})
        self._status = Status.FAILED
        self._error: str | None = None
        self._weights: str | None = None
        self._trouble: Trouble | None = None

    def run(self) -> Outcome:
        if self._start.over:
            return self._world.lead(lambda: revisit(self._job, self._start, self._run))
        try:
            with self._prepared(), self._recording_the_end():
                with self._advising_on_memory(), self._training() as batches:
                    e, validate = self.experiment, self._scorer.validate
                    for pause in self._pauses():
                        status = train(e.state, batches, validate, e.monitor, e.cadence, self._recorder, self._stopper)
                        if status != Status.PAUSED or e.state.progress.step != pause:
                            break
                    del e, validate, batches  # This frame would keep the tensors that are freed below.
                self._status = self._conclude(Status(status))
            if self._status == Status.FINISHED and self._world.leads:
                keep = checkpoints_to_keep(self._run, self.experiment.config.trainer.keep)
                Checkpoints(self._run.path).keep_only(keep)
            return Outcome(self._run.path, self._summary(), self._stopper.signal)
        finally:
            self._free_tensors()

    def _pauses(self) -> Iterator[int | None]:
        """Yields each step at which the loop must pause, so that a shorter job takes over its steps, and then None."""
        sharing, last_step = Sharing(self._job, self.experiment), self._stopper.last_step
        for step in sharing.steps:
            if last_step is None or step <= last_step:
                self._stopper.last_step = step
                yield step
                self._world.lead(partial(sharing.hand_over, step))
        self._stopper.last_step = last_step
        yield None

    def _free_tensors(self) -> None:
        """A model with a reference cycle, as Hugging Face's detectors have, would stay through a sweep's next jobs."""
        if hasattr(self, "experiment"):
            weights = [weakref.ref(parameter) for parameter in self.experiment.state.model.parameters()]
            for name in ("experiment", "_scorer", "_recorder"):
                vars(self).pop(name, None)
            if any(weight() is not None for weight in weights):  # Collecting takes longer than a small job.
                gc.collect()

    @contextmanager
    def _prepared(self) -> Iterator[None]:
        """Builds or restores the experiment, and notes this invocation in the run."""
        job, start, world, trainer = self._job, self._start, self._world, self._start.config.trainer
        jobs = job.sweep.parallel if job.sweep else 1
        cores = hardware.cores_per_process(world, jobs)
        default = 1 if job.sweep and job.sweep.one_thread else hardware.choose_threads(cores)
        threads = world.share(trainer.threads or default)
        with build_torch_flags(start.config, threads).applied(), ExitStack() as stack:
            with collected_log() as notes, self._recording_a_failed_set_up(start.config):
                for warning in job.warnings:
                    log.warning(warning)
                device = hardware.choose_device(trainer.device, job.slot * world.local_size + world.local_rank)
                hardware.peak_memory_mb(device)  # This resets an earlier job's peak.
                set_up = SetUp(job, start, Placement(device, world, world.local_size * jobs, cores))
                e = self.experiment = set_up.experiment(threads)
            stack.callback(e.workers.close)
            if world.leads:
                record_invocation(
                    job,
                    e.config,
                    e.reasons,
                    e.state.progress.step if start.resuming else None,
                    set_up.changes,
                    device=hardware.device_name(device),
                    ranks=world.size,
                    threads=threads,
                    channels_last=e.channels_last,
                    data=e.data.description(),
                    emulated=e.state.precision.emulated or e.state.precision.emulated_by_cuda,
                    **torch_flags.in_effect(device),
                )
                stack.enter_context(self._run.keeping_log(notes))
            pause = trainer.stop_after_steps and e.state.progress.step + trainer.stop_after_steps
            self._stopper = Stopper(
                world,
                last_step=min(filter(None, [pause, self._cut_step]), default=None),
                deadline=trainer.stop_after_minutes and job.started + 60 * trainer.stop_after_minutes,
                checkpoint_minutes=trainer.checkpoint_every_minutes,
            )
            log.info(_announcement(e), extra={"wrap": True})
            with self._stopper.catching_signals():
                yield

    @contextmanager
    def _recording_a_failed_set_up(self, config: Config) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A lone mistake leaves no folder behind, but a sweep must account for every job.
            if self._job.sweep and self._world.leads and not self._run.has_progress():
                record_invocation(self._job, config, {})
                self._run.record_failure(describe(error))
                with suppress(Exception):
                    self._build_loggers(config, 0).close(Status.FAILED)
            raise

    @contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        """However the block ends, the summary says so and the loggers are closed."""
        try:
            yield
        except Diverged as error:
            self._status, self._error = Status.DIVERGED, self._explain(error)
            self.experiment.state.progress.step = error.step
        except BaseException as error:
            self._status, self._error = Status.FAILED, describe(error)
            log.error(describe(error), extra={"file_only": True}, exc_info=not isinstance(error, UserError | RunError))
            raise
        finally:
            try:
                if self._world.leads:
                    self._run.write_summary(self._summary())
            except OSError:
                if self._status != Status.FAILED:  # Otherwise the first failure is the one to show.
                    raise
            finally:
                self._loggers.close(self._status)

    @contextmanager
    def _advising_on_memory(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, UserError | RunError) or not is_out_of_memory(error):
                raise
            e = self.experiment
            advice, override = advice_on_memory(e.config, was_rehearsed="trainer.accumulate" in e.reasons)
            lines = [f"{advice} {allocator_said(error)}"]
            if override and self._run.has_progress():
                lines.append(self._remedies.resume("To go on:", override))
            raise RunError("\n".join(lines)) from error

    @contextmanager
    def _training(self) -> Iterator[Iterator[list[Any]]]:
        """Starts the loggers and the display, and gives the batches from the present step on."""
        e, leads = self.experiment, self._world.leads
        progress, clock = e.state.progress, e.state.clock
        if leads:
            self._run.write_summary(progress.summary(Status.RUNNING))
            self._loggers = self._build_loggers(e.config, progress.closed_step)
            if self._start.inherits:
                self._loggers.log_inherited(self._run.history.rows())
        with ExitStack() as stack:
            alone = not self._job.sweep or self._job.sweep.parallel == 1  # Several bars would overwrite each other.
            bar = stack.enter_context(progress_bar(clock.total_steps, progress.step, leads and alone))
            display = Display(
                clock, e.monitor.metric, bar, Forecast(e.state, e.cadence, e.eval_batches, e.eval_precision)
            )
            self._recorder = Recorder(self._run, progress, e.checkpoint_header(), self._loggers, display, leads)
            self._scorer = Scorer(e, self._run, self._recorder, self._stopper)
            batches = stack.enter_context(closing(e.train_batches.from_step(progress.step)))
            if e.config.trainer.profile and leads:
                batches = stack.enter_context(closing(profiled(batches, self._run.path / "profile.json")))
            yield batches

    def _conclude(self, status: Status) -> Status:
        """Scores what is due once the loop has ended."""
        progress = self.experiment.state.progress
        best = self._best() if status == Status.FINISHED else None
        try:
            with progress.timer("evaluation"):
                if best:
                    weights = _digest(self.experiment.state)  # The model is about to be given the best weights.
                    self._scorer.score_end(best)
                    self._weights = weights
                elif status == Status.PAUSED and self._cut_step and progress.step >= self._cut_step:
                    self._scorer.score_cut()
        except Interrupted:
            return Status.INTERRUPTED
        if best and (trouble := trouble_of(progress, self.experiment.data.splits["val"], self._remedies)):
            self._trouble = trouble
            log.warning(f"{trouble.what} {trouble.advice}", extra={"file_only": True})  # The result shows it too.
        return status

    @property
    def _remedies(self) -> Remedies:
        return Remedies(self._run.path, self.experiment.config)

    @property
    def _cut_step(self) -> int | None:
        fraction = self._job.sweep and self._job.sweep.cut
        return math.ceil(fraction * self.experiment.state.clock.total_steps) if fraction else None

    def _best(self) -> Best:
        """Returns the best evaluation. Call it only after the last step."""
        state = self.experiment.state
        progress = state.progress
        if progress.step < state.clock.total_steps:
            log.info(f"Stopped early: no new best in {progress.evaluations_since_best} evaluation(s).")
        if progress.best is None:
            has_loss = any(name.endswith("/loss") and name.startswith("val") for name in progress.latest)
            if has_loss and progress.evaluations_since_best:
                raise Diverged(progress.step, "the validation loss is not finite")
            raise RunError(
                f"No evaluation gave a value of {self.experiment.monitor.metric}, so there is no best checkpoint. "
                "Train further, or monitor another metric."
            )
        return progress.best

    def _explain(self, error: Diverged) -> str:
        try:
            remedies = Remedies(self._run.path, self.experiment.config, has_finished=False)
            report = diagnose(self.experiment.state, self.experiment.train_batches, error, remedies)
        except Exception as second:  # The divergence is the news, whatever happens to its report.
            log.warning(f"The step could not be replayed for a report: {describe(second)}")
            return str(error)
        if self._world.leads:
            file = self._run.path / "divergence.json"
            write_json(file, report)
            log.error(f"{error}\n{account_of(report)}\n  The full report is {file}")
        return f"{error} {report['advice']}"

    def _summary(self) -> Summary:
        summary = self.experiment.state.progress.summary(self._status, self._error)
        return replace(summary, weights=self._weights, trouble=self._trouble)

    def _build_loggers(self, config: Config, start_step: int) -> Loggers:
        job, sweep = self._job, self._job.sweep
        labels = {"choices": job.choices} | ({"arm": sweep.arm, "role": sweep.role} if sweep else {})
        return build_loggers(config, job.directory, labels, sweep.directory if sweep else None, start_step)


def _digest(state: TrainState) -> str:
    """Returns a digest of the weights that are evaluated."""
    digest = hashlib.sha256()
    for model in state.candidates().values():
        for tensor in filter(torch.is_tensor, model.state_dict().values()):
            digest.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _announcement(experiment: Experiment) -> str:
    state, data, trainer = experiment.state, experiment.data, experiment.config.trainer
    total = sum(p.numel() for p in state.model.parameters())
    trained = sum(p.numel() for p in state.model.parameters() if p.requires_grad)
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in data.splits.items())
    steps = "1 step" if state.clock.total_steps == 1 else f"{state.clock.total_steps:,} steps"
    return (
        f"Training {trained:,}{'' if trained == total else f' of {total:,}'} parameters on "
        f"{hardware.device_name(state.precision.device)} ({state.world.size} rank(s), {trainer.threads} thread(s), "
        f"{trainer.amp}): {len(data.classes)} classes; {sizes} images; {steps}."
    )
