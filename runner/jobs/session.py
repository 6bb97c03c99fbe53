"""One invocation of a run: train it, and leave its record in order however it ends."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import torch

from runner import build
from runner.build import Experiment, Placement
from runner.config.tree import Settings
from runner.errors import Interrupted, RunError, UserError, describe, some
from runner.jobs import invocation
from runner.jobs.job import Job, Outcome
from runner.jobs.restore import on_rank_zero, revisit, set_up
from runner.jobs.resume_rules import Admission
from runner.loggers.interface import Loggers
from runner.metrics import Metrics
from runner.storage.checkpoints import Checkpoints, read_checkpoint, selected_weights
from runner.storage.directory import RunDirectory
from runner.storage.files import write_json
from runner.training import hardware
from runner.training.display import Display, progress_bar
from runner.training.divergence import diagnose
from runner.training.evaluation import evaluate
from runner.training.loop import train
from runner.training.progress import Diverged
from runner.training.recorder import Recorder, summary_of
from runner.training.stopping import Stopper
from runner.training.world import World

log = logging.getLogger(__name__)


def conduct(job: Job, admission: Admission, world: World | None = None) -> Outcome:
    """The caller holds the directory's lock on rank 0."""
    world, run = world or World(), RunDirectory(job.directory)
    if admission.over:
        return on_rank_zero(world, lambda: revisit(job, admission, run))

    config = admission.settings["trainer"]
    sharers = world.local_size * (job.sweep.parallel if job.sweep else 1)
    config["threads"] = world.share(config["threads"] or hardware.choose_threads(sharers))
    with hardware.torch_switches(config["threads"], config["deterministic"]), ExitStack() as stack:
        notes = stack.enter_context(invocation.early_log())
        try:
            for warning in job.warnings:
                log.warning(warning)
            slot = job.sweep.slot if job.sweep else 0
            device = hardware.choose_device(config["device"], slot * world.local_size + world.local_rank)
            experiment, changes = set_up(
                job, admission, run, Placement(device, hardware.choose_workers(device, sharers), world)
            )
        except Exception as error:
            # A lone mistake leaves no folder behind, but a sweep must account for every job.
            if job.sweep and world.leads and not run.has_progress():
                invocation.record_start(job, admission.settings, run, {})
                run.write_summary(run.summary() | {"status": "failed", "error": describe(error)})
                with suppress(Exception):
                    _loggers(job, admission.settings, 0).close("failed")
            raise
        if world.leads:
            facts = {
                "device": _device_name(device),
                "ranks": world.size,
                "data": experiment.data.description(),
            }
            invocation.record_start(
                job,
                experiment.settings,
                run,
                facts,
                admission.resuming,
                experiment.trainer.progress.step,
                changes,
            )
            stack.enter_context(run.keeping_log(notes))
        return _train(job, experiment, run)


def _loggers(job: Job, settings: Settings, start_step: int) -> Loggers:
    labels: dict[str, Any] = {"choices": job.choices}
    if job.sweep:
        labels |= {"arm": job.sweep.arm, "role": job.sweep.role}
    return build.build_loggers(settings, job.directory, labels, job.sweep.directory if job.sweep else None, start_step)


def _train(job: Job, experiment: Experiment, run: RunDirectory) -> Outcome:
    trainer, config = experiment.trainer, experiment.settings["trainer"]
    progress, world, clock = trainer.progress, trainer.world, trainer.clock
    stopper = Stopper(
        world,
        last_step=config["stop_after_steps"] and progress.step + config["stop_after_steps"],
        deadline=config["stop_after_minutes"] and job.started + 60 * config["stop_after_minutes"],
        checkpoint_minutes=config["checkpoint_every_minutes"],
    )
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in experiment.data.splits.items())
    log.info(
        f"Training {sum(p.numel() for p in trainer.model.parameters()):,} parameters on "
        f"{_device_name(trainer.precision.device)} "
        f"({world.size} rank(s), {config['threads']} thread(s), {config['amp']}): {len(experiment.data.classes)} "
        "classes; "
        f"{sizes} images; {clock.total_steps:,} steps."
    )
    status, failure, loggers = "failed", {}, Loggers({})
    with stopper.catching_signals():
        try:
            if world.leads:
                run.write_summary(summary_of(progress, "running"))
                loggers = _loggers(job, experiment.settings, progress.closed_step)
            status = _run_loop(experiment, run, loggers, stopper)
        except Diverged as error:
            status, failure = "diverged", {"error": _report_divergence(experiment, run, error)}
            progress.step = error.step
        except BaseException as error:
            failure = {"error": describe(error)}
            log.error(
                failure["error"],
                extra={"file_only": True},
                exc_info=not isinstance(error, UserError | RunError),
            )
            raise
        finally:
            summary = summary_of(progress, status) | failure
            try:
                if world.leads:
                    run.write_summary(summary)
            except OSError:
                if status != "failed":  # otherwise the first failure is the one to show
                    raise
            finally:
                loggers.close(status)
    return Outcome(run.path, summary, stopper.signal)


def _run_loop(experiment: Experiment, run: RunDirectory, loggers: Loggers, stopper: Stopper) -> str:
    trainer, batches = experiment.trainer, experiment.eval_batches
    progress, world, task = trainer.progress, trainer.world, trainer.task

    def scores_of(model: torch.nn.Module, split: str, prefix: str) -> Metrics:
        scores, predictions = evaluate(model, task, batches[split], experiment.eval_precision, world, stopper)
        if prefix == "val" and world.leads:
            recorder.log_pictures(task.pictures(predictions, batches[split].dataset))
        return {f"{prefix}/{name}": value for name, value in scores.items()}

    def validate() -> Metrics:
        return {
            name: value
            for prefix, model in trainer.candidates().items()
            for name, value in scores_of(model, "val", prefix).items()
        }

    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar(trainer.clock.total_steps, progress.step, world.leads))
        display = Display(trainer.clock, experiment.monitor.metric, bar)
        recorder = Recorder(run, progress, experiment.checkpoint_header(), loggers, display, world.leads)
        stream: Iterator[Any] = stack.enter_context(closing(experiment.train_batches.from_step(progress.step)))
        if experiment.settings["trainer"]["profile"] and world.leads:
            stream = stack.enter_context(closing(invocation.profiled(stream, run.path / "profile.json")))
        status = train(trainer, stream, validate, experiment.monitor, experiment.cadence, recorder, stopper)
    if status != "finished":
        return status

    if progress.step < trainer.clock.total_steps:
        log.info(f"Stopped early: no new best in {progress.evaluations_since_best} evaluation(s).")
    if progress.best is None:
        if (
            any(name.endswith("/loss") and name.startswith("val") for name in progress.latest)
            and progress.evaluations_since_best
        ):
            raise Diverged(progress.step, "the validation loss is not finite")
        raise RunError(
            f"No evaluation gave a value of {experiment.monitor.metric}, so there is no best checkpoint. Train "
            "further, or monitor another metric."
        )
    if "test" in batches:
        best = on_rank_zero(world, lambda: selected_weights(read_checkpoint(Checkpoints(run).best)))
        trainer.model.load_state_dict(best)
        try:
            with progress.timer("evaluation"):
                recorder.log_test(scores_of(trainer.model, "test", "test"))
        except Interrupted:
            return "interrupted"
    return status


def _report_divergence(experiment: Experiment, run: RunDirectory, error: Diverged) -> str:
    try:
        report = diagnose(experiment.trainer, experiment.train_batches, error)
    except Exception as second:  # the divergence is the news, whatever happens to its report
        log.warning(f"The step could not be replayed for a report: {describe(second)}")
        return str(error)
    if experiment.trainer.world.leads:
        write_json(run.path / "divergence.json", report)
        recent = report["recent"][-5:]
        log.error(
            f"{error}\n"
            f"  First non-finite output: {report['first_non_finite_module'] or 'none in the forward pass'}\n"
            f"  The same batch in fp32: {'finite' if report['finite_in_fp32'] else 'not finite'}\n"
            f"  Last gradient norms: {', '.join(format(entry['grad_norm'], '.3g') for entry in recent)}\n"
            f"  Last loss scales: {', '.join(format(entry['loss_scale'], 'g') for entry in recent)}\n"
            f"  Samples: {some(report['samples'])}\n"
            f"  {report['advice']}\n"
            f"  The full report is {run.path / 'divergence.json'}"
        )
    return f"{error} {report['advice']}"


def _device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
