"""Gets a run ready: reads its data, refuses what may not continue, and restores its checkpoint."""

import logging

from msgspec.structs import replace

from runner import setup
from runner.config.catalog import entry_of, keys_in, keys_with
from runner.config.changes import DATA_PATHS, Change, differences
from runner.config.keys import Role
from runner.config.schema import Config
from runner.config.tree import get, under
from runner.data.overlap import trained_images
from runner.errors import UserError, some
from runner.jobs import invocation, staleness
from runner.jobs.job import Job, Outcome
from runner.jobs.job_data import fingerprints_of, read_data, todays_fingerprints
from runner.jobs.resume_rules import Start, refusal
from runner.jobs.staleness import Review
from runner.setup import Experiment
from runner.status import Status
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory
from runner.storage.records import Checkpoint
from runner.terminal import command
from runner.training.hardware import Placement

log = logging.getLogger(__name__)

_NOTABLE_JUMP = 1.2


def review_of(job: Job, config: Config, run: RunDirectory) -> Review:
    return staleness.review(run, config.settings, job.cwd, todays_fingerprints(config, job.invocation, run))


def _stale(run: RunDirectory, found: Review, can_be_allowed: bool) -> UserError:
    advice = "Add restart=true to set it aside and train it again, or choose another name."
    if can_be_allowed:
        advice += " If the change does not matter, add allow_changes=true instead, which records that."
    return staleness.stale_error(f"{run.path} is stale, so nothing was trained. Since it ran:", [found], advice)


def revisit(job: Job, start: Start, run: RunDirectory) -> Outcome:
    """A run that is over trains nothing. Its result is handed back only if it is that of today's ingredients."""
    found = review_of(job, start.config, run)
    if found.data or (found.edits and not start.config.allow_changes):
        raise _stale(run, found, can_be_allowed=not found.data)
    staleness.accept(run, found)
    invocation.record_membership(job, run)
    run.mend_history()
    if run.summary().status == Status.FINISHED and start.config.trainer.keep in ("best", "none"):
        Checkpoints(run.path).keep_only(start.config.trainer.keep)
    return Outcome(run.path, run.summary(), trained=False)


def set_up(job: Job, start: Start, run: RunDirectory, place: Placement) -> tuple[Experiment, list[Change]]:
    world, changes, files = place.world, list(start.changes), Checkpoints(run.path)
    checkpoint = world.lead(lambda: files.latest(run.summary())) if start.resuming else None
    earlier = None if checkpoint else setup.initial_run(start.config)
    config = start.config if start.resuming else setup.settle_start(start.config, earlier)
    data = read_data(config, job.invocation)
    if checkpoint:
        data = data.as_fingerprinted(checkpoint.data)
    data.raise_errors()
    data.log_problems()
    if world.leads and not checkpoint:
        for problem in setup.advice_on(config, data):
            log.warning(problem.message)
    fingerprints, found = fingerprints_of(data), None
    if checkpoint:
        found = world.lead(lambda: staleness.review(run, config.settings, job.cwd, fingerprints))
        if found.changes and not config.allow_changes:
            raise _stale(run, found, can_be_allowed=True)
        changes += found.changes
    elif world.leads:  # This reads the code before it is imported, so that a later edit is not taken for it.
        staleness.ingredients_of(config.settings, job.cwd)
    if checkpoint and checkpoint.classes != data.classes:
        raise UserError(
            f"{run.path} was trained on other classes ({some(checkpoint.classes)}). Use another name with "
            f"init_from={run.path}."
        )
    experiment = setup.build_experiment(config, data, place, earlier, checkpoint)
    if checkpoint and checkpoint.step > experiment.state.clock.total_steps:
        raise UserError(
            f"{run.path} has taken {checkpoint.step} steps, so its schedule cannot shrink to "
            f"{experiment.state.clock.total_steps}."
        )
    if checkpoint and start.guarded and not _steps_remain(experiment, checkpoint):
        raise refusal(
            run,
            changes,
            "It has no step left to take, so its result would not be that of the new settings. Lengthen it too, "
            "choose another name, or add restart=true.",
        )
    past = None
    if checkpoint:
        past = setup.past_training(config, checkpoint, run.path)
    elif earlier:
        past = setup.past_training(config, earlier.checkpoint, earlier.folder)
    if past:
        past.warn_of_overlap(data)
    if start.resuming:
        _restore(experiment, run, files, checkpoint, changes)
    experiment = setup.with_features(experiment, place)  # of the restored weights
    if world.leads:
        run.write_trained_images(trained_images(data, past))
        if found:
            by_a_setting = any(under(change.key, "data") and change.key not in DATA_PATHS for change in start.changes)
            record = staleness.continued(found, fingerprints, by_a_setting)
        else:
            record = replace(staleness.ingredients_of(config.settings, job.cwd), data=fingerprints)
        run.write_ingredients(record)
    return experiment, changes


def _steps_remain(experiment: Experiment, checkpoint: Checkpoint) -> bool:
    saved = checkpoint.progress
    assert saved is not None
    return saved.closed_step < experiment.state.clock.total_steps and not experiment.monitor.out_of_patience(saved)


def _restore(
    experiment: Experiment, run: RunDirectory, files: Checkpoints, checkpoint: Checkpoint | None, changes: list[Change]
) -> None:
    """The first point at which a resumed run's files change: everything that could refuse has passed."""
    state, world = experiment.state, experiment.state.world
    if checkpoint:
        # Against the checkpoint's own settings: an earlier invocation may have changed them and never saved.
        then, now = Config.of(checkpoint.config), experiment.config
        same_groups = all(
            get(then.settings, key) == get(now.settings, key)
            for key in ("optimizer", "param_groups", "trainer.freeze_bn")
        )
        try:
            state.restore(checkpoint, None if same_groups else {*then.node("optimizer"), *now.node("optimizer")})
        except RuntimeError as error:
            raise refusal(run, changes, f"Its weights do not fit the model that these build: {error}") from error
    if world.leads:
        run.mend_history()
        # First of all, or a kill would leave a finished run with the new settings and the old result.
        run.write_summary(state.progress.summary(Status.RUNNING))
        files.reconcile(checkpoint)
        run.history.rewind(state.progress.closed_step)
    if checkpoint is None:
        return
    progress = state.progress
    assert checkpoint.progress is not None
    progress.restore(world.share(checkpoint.progress))  # Reconciling may have given up a lost best.
    progress.latest = {name: value for name, value in progress.latest.items() if not name.startswith("test/")}
    log.info(f"Resuming {run.path} from step {progress.step}.")
    for change in changes:
        log.info(f"Changed: {change}")
    if progress.best and (rescored := _scoring_changes(experiment, checkpoint)):
        log.warning(
            f"The scores so far no longer compare with those to come ({some(rescored)} changed), so the best is chosen "
            "anew."
        )
        progress.best, progress.evaluations_since_best = None, 0
    _warn_of_a_jump(experiment, then, run)
    if any(under(change.key, "trainer.device", "trainer.threads", "ranks") for change in changes):
        log.warning(
            "The hardware settings changed, so the result may differ from an unbroken run's in rounding and random "
            "draws."
        )


def _scoring_changes(experiment: Experiment, checkpoint: Checkpoint) -> list[str]:
    settings = experiment.config.settings
    keys = [name for name, key in keys_in(settings).items() if key.role is Role.SCORING]
    # Any argument of the user's own task may be one that it scores by.
    keys += [] if entry_of("task", settings["task"]) else ["task"]
    keys += [] if entry_of("data", settings["data"]) else keys_with(Role.SCORING)
    changed = [change.key for change in differences(checkpoint.config, settings) if under(change.key, *keys)]
    if checkpoint.data.fingerprint["val"] != experiment.data.fingerprints["val"]:
        changed.append("the validation data")
    return changed


def _warn_of_a_jump(experiment: Experiment, then: Config, run: RunDirectory) -> None:
    """The lr is a function of the step and the whole schedule, so a longer schedule takes it back up."""
    state = experiment.state
    last = max(0, state.progress.step - 1)
    before = setup.build_schedule(then, setup.build_clock(then, state.clock.pass_length))(last)
    after = state.schedule(last)
    if before and after and max(after / before, before / after) > _NOTABLE_JUMP:
        how = f"rises {after / before:,.1f}-fold" if after > before else f"falls {before / after:,.1f}-fold"
        log.warning(
            f"The lr {how} here, because the schedule changed. The result will not be that of a run that had these "
            "settings from its start. For a clean schedule, start anew: "
            f"{command('rerun', run.path)}"
        )
