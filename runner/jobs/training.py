"""One invocation of a run: set it up or restore it, train, and leave its record in order."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any, TypeVar

import torch

from runner import experiment as build
from runner.config.changes import DATA_PATHS, Change
from runner.config.tree import Settings, under
from runner.data.assembly import Data
from runner.errors import Interrupted, RunError, UserError, describe, some
from runner.experiment import Experiment, Placement
from runner.jobs import bookkeeping
from runner.jobs.admission import Admission, refusal
from runner.jobs.job import Job, Outcome
from runner.runs.checkpoints import Checkpoint, Checkpoints, read_checkpoint, selected_weights
from runner.runs.directory import RunDirectory
from runner.runs.display import Display, progress_bar
from runner.runs.files import write_json
from runner.runs.loggers import Loggers
from runner.runs.progress import Diverged, Metrics
from runner.runs.recorder import Recorder, summary_of
from runner.training import hardware
from runner.training.divergence import diagnose
from runner.training.evaluation import evaluate
from runner.training.loop import train
from runner.training.stopping import Stopper
from runner.training.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")
_sweep_data: dict[str, Data] = {}  # the last data that a sweep read


def conduct(job: Job, admission: Admission, world: World | None = None) -> Outcome:
    """The caller holds the directory's lock on rank 0."""
    world, run = world or World(), RunDirectory(job.directory)
    if admission.over:
        return on_rank_zero(world, lambda: _revisit(job, admission, run))

    config = admission.settings["trainer"]
    sharers = world.local_size * (job.sweep.parallel if job.sweep else 1)
    config["threads"] = world.share(config["threads"] or hardware.choose_threads(sharers))
    with hardware.torch_switches(config["threads"], config["deterministic"]), ExitStack() as stack:
        notes = stack.enter_context(bookkeeping.early_log())
        try:
            for warning in job.warnings:
                log.warning(warning)
            slot = job.sweep.slot if job.sweep else 0
            device = hardware.choose_device(config["device"], slot * world.local_size + world.local_rank)
            experiment, changes = _set_up(
                job, admission, run, Placement(device, hardware.choose_workers(device, sharers), world)
            )
        except Exception as error:
            # A lone mistake leaves no folder behind, but a sweep must account for every job.
            if job.sweep and world.leads and not run.has_progress():
                bookkeeping.record_start(job, admission.settings, run, {})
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
            bookkeeping.record_start(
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


def on_rank_zero(world: World, work: Callable[[], T]) -> T:
    """Does the work on rank 0, and gives every rank its result or its refusal."""
    result: Any = None
    if world.leads:
        try:
            result = work()
        except UserError as error:
            result = error
    result = world.share(result)
    if isinstance(result, UserError):
        raise result
    return result


def _read_data(job: Job, settings: Settings) -> Data:
    if job.sweep is None or settings["data"]["_target_"].endswith("custom_data"):  # the user's may keep state
        return build.load_data(settings)
    key = json.dumps([job.sweep.invocation, build.reader_node(settings), build.split_options(settings)])
    if key not in _sweep_data:
        _sweep_data.clear()
        _sweep_data[key] = build.load_data(settings)
    return _sweep_data[key]


def _data_change(run: RunDirectory, data: Data) -> list[Change]:
    recorded = run.meta().get("data", {}).get("fingerprint", data.fingerprints)
    names = dict.fromkeys([*recorded, *data.fingerprints])
    found = [Change(f"data fingerprint ({name})", recorded.get(name), data.fingerprints.get(name)) for name in names]
    return [change for change in found if change.old != change.new]


def _revisit(job: Job, admission: Admission, run: RunDirectory) -> Outcome:
    """A run that is over trains nothing, but its result may no longer describe today's data and code."""
    try:
        changed = _data_change(run, _read_data(job, admission.settings))
    except UserError as error:
        changed = []
        log.warning(f"The data of {run.path} could not be compared with what it was trained on: {error}")
    moved = [change for change in admission.changes if change.key in DATA_PATHS]
    if changed and moved:
        raise refusal(
            run,
            moved + changed,
            "It is over, and was trained on other data. Choose another name, or add restart=true.",
        )
    if changed:
        log.warning(f"The data has changed since {run.path} was trained. restart=true trains it again.")
    if bookkeeping.code_of(admission.settings) != run.meta().get("code"):
        log.warning(f"The code has changed since {run.path} was trained. restart=true trains it again.")
    bookkeeping.record_membership(job, run)
    return Outcome(run.path, run.summary(), trained=False)


def _set_up(job: Job, admission: Admission, run: RunDirectory, place: Placement) -> tuple[Experiment, list[Change]]:
    settings, world, changes = admission.settings, place.world, list(admission.changes)
    data = _read_data(job, settings)
    data.raise_errors()
    data.log_problems()

    files = Checkpoints(run)
    checkpoint = on_rank_zero(world, files.latest) if admission.resuming else None
    if admission.resuming and (changed := on_rank_zero(world, lambda: _data_change(run, data))):
        changes += changed
        if not settings["allow_changes"]:
            raise refusal(run, [change for change in changes if change.key.startswith("data")])
    if checkpoint and checkpoint["classes"] != data.classes:
        raise UserError(
            f"{run.path} was trained on other classes ({some(checkpoint['classes'])}). Use another name with "
            f"init_from={run.path}."
        )
    experiment = build.build_experiment(settings, data, place, checkpoint)
    if checkpoint and checkpoint["step"] > experiment.trainer.clock.total_steps:
        raise UserError(
            f"{run.path} has taken {checkpoint['step']} steps, so its schedule cannot shrink to "
            f"{experiment.trainer.clock.total_steps}."
        )
    if checkpoint and admission.guarded and not _steps_remain(experiment, checkpoint):
        raise refusal(
            run,
            changes,
            "It has no step left to take, so its result would not be that of the new settings. Lengthen it too, "
            "choose another name, or add restart=true.",
        )
    if admission.resuming:
        _restore(experiment, run, files, checkpoint, changes)
    return experiment, changes


def _steps_remain(experiment: Experiment, checkpoint: Checkpoint) -> bool:
    progress, patience = checkpoint["progress"], experiment.monitor.patience
    out_of_patience = patience is not None and progress["evaluations_since_best"] >= patience
    return progress["closed_step"] < experiment.trainer.clock.total_steps and not out_of_patience


def _restore(
    experiment: Experiment,
    run: RunDirectory,
    files: Checkpoints,
    checkpoint: Checkpoint | None,
    changes: list[Change],
) -> None:
    """The first point at which a resumed run's files change: everything that could refuse has passed."""
    trainer, world = experiment.trainer, experiment.trainer.world
    if world.leads:
        files.reconcile(checkpoint)
        run.history.rewind(checkpoint["progress"]["closed_step"] if checkpoint else 0)
    if checkpoint is None:
        return
    checkpoint["progress"] = world.share(checkpoint["progress"])
    # Against the checkpoint's own settings: an earlier invocation may have changed them and never saved.
    then, now = checkpoint["config"], experiment.settings
    trainer.load_state_dict(
        checkpoint,
        same_groups=all(then[k] == now[k] for k in ("optimizer", "param_groups"))
        and then["trainer"]["freeze_bn"] == now["trainer"]["freeze_bn"],
    )
    progress = trainer.progress
    progress.latest = {name: value for name, value in progress.latest.items() if not name.startswith("test/")}
    rescored = any(then["monitor"][key] != now["monitor"][key] for key in ("metric", "mode"))
    if progress.best and (rescored or checkpoint["data"]["fingerprint"]["val"] != experiment.data.fingerprints["val"]):
        log.warning(
            "The monitor or the validation data changed, so the best is chosen anew from the evaluations to come."
        )
        progress.best, progress.evaluations_since_best = None, 0
    log.info(f"Resuming {run.path} from step {progress.step}.")
    for change in changes:
        log.info(f"Changed: {change}")
    if any(under(change.key, "trainer.device", "trainer.threads", "ranks") for change in changes):
        log.warning(
            "The hardware settings changed, so the result may differ from an unbroken run's in rounding and random "
            "draws."
        )
    if run.meta().get("code") != bookkeeping.code_of(now) and world.leads:
        log.warning("The code has changed since this run last trained.")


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
            stream = stack.enter_context(closing(bookkeeping.profiled(stream, run.path / "profile.json")))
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
