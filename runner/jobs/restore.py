"""Gets a run ready. It reads the data, refuses what may not continue, and restores the checkpoint."""

import dataclasses
import logging
from pathlib import Path

from msgspec.structs import replace

from runner.config.catalog import keys_with
from runner.config.changes import DATA_PATHS, Change, differences, fixed_keys, identity
from runner.config.keys import Role
from runner.config.schema import Config
from runner.config.tree import get, under
from runner.data.assembly import Data
from runner.data.overlap import PastTraining, trained_images
from runner.errors import UserError, some
from runner.jobs import invocation, staleness
from runner.jobs.job import Job, Outcome
from runner.jobs.job_data import fingerprints_of, read_data, todays_fingerprints
from runner.jobs.resume_rules import Start, refusal
from runner.jobs.staleness import Review
from runner.loggers.wandb_model import checkpoints_to_keep
from runner.setup.accumulation import rehearsed
from runner.setup.batches import build_clock
from runner.setup.data import advice_on, past_training
from runner.setup.experiment import Experiment, build_experiment
from runner.setup.features import with_features
from runner.setup.resolve import Resolved, resolve
from runner.setup.state import build_schedule
from runner.status import Status
from runner.storage.checkpoints import Checkpoints
from runner.storage.directory import RunDirectory
from runner.storage.ingredients import Fingerprints, Ingredients
from runner.storage.records import Checkpoint, ProgressRecord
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
        Checkpoints(run.path).keep_only(checkpoints_to_keep(run, start.config.trainer.keep))
    return Outcome(run.path, run.summary(), trained=False)


def assemble(resolved: Resolved, folder: Path, place: Placement) -> tuple[Experiment, PastTraining | None]:
    """Builds the experiment of the run in `folder`. It scores no image that its weights were trained on before."""
    config, past = resolved.config, None
    if resolved.resumed:
        past = past_training(config, resolved.resumed, folder)
    elif resolved.initial:
        past = past_training(config, resolved.initial.checkpoint, resolved.initial.folder)
    if past:
        resolved = dataclasses.replace(resolved, data=past.unseen(resolved.data))
    return build_experiment(resolved, place), past


def load(experiment: Experiment, checkpoint: Checkpoint) -> None:
    """Gives the experiment the checkpoint's state, as far as that still applies under the experiment's settings."""
    # The checkpoint's own settings count, because an earlier invocation may have changed them and never saved.
    then, now = checkpoint.config, experiment.config.settings

    def changed(*keys: str) -> bool:
        return any(get(then, key) != get(now, key) for key in keys)

    if changed("trainer.initial_loss_scale"):
        checkpoint = replace(checkpoint, scaler=None)
    if _has_another_optimizer(experiment, checkpoint):
        checkpoint = replace(checkpoint, optimizer=experiment.state.optimizer.state_dict())
    regrouped = changed("optimizer", "param_groups", "trainer.freeze_bn")
    experiment.state.restore(checkpoint, {*then["optimizer"], *now["optimizer"]} if regrouped else None)


def _has_another_optimizer(experiment: Experiment, checkpoint: Checkpoint) -> bool:
    """Returns whether the optimizer is of a kind to which the saved state means nothing. Only a fork's can be."""
    now = experiment.config.settings
    return any(get(checkpoint.config, key) != get(now, key) for key in fixed_keys(now) if under(key, "optimizer"))


class SetUp:
    """Builds the experiment of a new run, or restores that of a stored one. Every refusal comes before any write."""

    def __init__(self, job: Job, start: Start, place: Placement) -> None:
        self._job, self._start, self._place, self._world = job, start, place, place.world
        self._run, self._files = RunDirectory(job.directory), Checkpoints(job.directory)
        self._checkpoint: Checkpoint | None = None
        self._review: Review | None = None
        self.changes = list(start.changes)  # of the settings, and then of the ingredients too

    def experiment(self, threads: int) -> Experiment:
        run, world = self._run, self._world
        if self._start.resuming:
            self._checkpoint = world.lead(lambda: self._files.latest(run.summary()))
        checkpoint = self._checkpoint
        if not checkpoint and world.lead(lambda: run.meta().origin):
            raise UserError(
                f"{run.path} is a fork, and has lost its checkpoints. To fork it again: "
                f"{command('resume', run.path, 'restart=true')}"
            )
        resolved = self._rehearsed(resolve(self._start.config, self._read, threads, checkpoint))
        config, data = resolved.config, resolved.data
        if world.leads and not checkpoint:
            for problem in advice_on(config, data):
                problem.log(log)
        experiment, past = assemble(resolved, run.path, self._place)
        if checkpoint:
            self._load(experiment, checkpoint)
        if self._start.resuming:
            self._rewind(experiment.state.progress)
        if checkpoint:
            self._announce_the_resume(experiment, checkpoint)
        experiment = with_features(experiment)  # They are those of the restored weights.
        if world.leads:
            run.write_trained_images(*trained_images(data, past))
            run.write_ingredients(self._ingredients(config, fingerprints_of(data)))
        return experiment

    def _rehearsed(self, resolved: Resolved) -> Resolved:
        """A stored run keeps its micro-batches. Only with allow_changes does `auto` make them smaller."""
        before, asked = resolved.config.trainer.accumulate, self._job.config
        resolved = rehearsed(resolved, self._place, asked.trainer.accumulate == "auto" and asked.allow_changes)
        if before not in ("auto", now := resolved.config.trainer.accumulate):
            self.changes.append(Change("trainer.accumulate", before, now))
        return resolved

    def _read(self, config: Config) -> Data:
        """Reads the data, and checks the ingredients before the task and the model are imported."""
        job, run, checkpoint = self._job, self._run, self._checkpoint
        data = read_data(config, job.invocation).as_fingerprinted(checkpoint.data if checkpoint else None)
        data.raise_errors()
        data.log_problems()
        if not checkpoint:
            if self._world.leads:  # This notes the code as it is now, so that a later edit is not taken for it.
                staleness.ingredients_of(config.settings, job.cwd)
            return data
        found = self._world.lead(lambda: staleness.review(run, config.settings, job.cwd, fingerprints_of(data)))
        # A fork's parent was checked, so what differs now is what the fork's own settings bring.
        if found.changes and not config.allow_changes and not self._start.forking:
            raise _stale(run, found, can_be_allowed=True)
        if checkpoint.classes != data.classes:
            raise UserError(
                f"{run.path} was trained on other classes ({some(checkpoint.classes)}). Use another name with "
                f"init_from={run.path}."
            )
        self._review = found
        # A module that only came or went with a fork's settings is no edit.
        self.changes += [one for one in found.changes if not self._start.forking or (one.old and one.new)]
        return data

    def _load(self, experiment: Experiment, checkpoint: Checkpoint) -> None:
        state, run = experiment.state, self._run
        if checkpoint.step > state.clock.total_steps:
            raise UserError(
                f"{run.path} has taken {checkpoint.step} steps, so its schedule cannot shrink to "
                f"{state.clock.total_steps}."
            )
        try:
            load(experiment, checkpoint)
        except RuntimeError as error:
            raise refusal(run, self.changes, f"Its weights do not fit the model that these build: {error}") from error
        progress = state.progress
        is_over = progress.closed_step >= state.clock.total_steps or experiment.monitor.out_of_patience(progress)
        if is_over and self._start.forking and identity(checkpoint.config) != identity(experiment.config.settings):
            raise UserError(
                f"The run ends at step {checkpoint.step}, so a fork there has no step left for its changes. Fork it "
                "earlier, or lengthen it too."
            )
        if is_over and self._start.guarded:
            raise refusal(
                run,
                self.changes,
                "It has no step left to take, so its result would not be that of the new settings. Lengthen it too, "
                "choose another name, or add restart=true.",
            )

    def _rewind(self, progress: ProgressRecord) -> None:
        """Takes the run's files back to its checkpoint. This is the first point at which they change."""

        def rewind_files() -> bool:
            self._run.mend_history()
            # This comes first, or a kill would leave a finished run with the new settings and the old result.
            self._run.write_summary(progress.summary(Status.RUNNING))
            has_its_best = self._files.reconcile(self._checkpoint)
            self._run.history.rewind(progress.closed_step)
            return has_its_best

        if not self._world.lead(rewind_files):
            progress.best, progress.evaluations_since_best = None, 0
        progress.latest = {name: value for name, value in progress.latest.items() if not name.startswith("test/")}

    def _announce_the_resume(self, experiment: Experiment, checkpoint: Checkpoint) -> None:
        """Says what has changed and what follows from it. A best that no longer compares is given up."""
        progress = experiment.state.progress
        if self._start.inherits:
            source = "its parent" if self._start.forking else "a longer job of the sweep"
            log.info(f"It shares its first {progress.step} step(s) with {source}, and starts from there.")
        else:
            log.info(f"Resuming {self._run.path} from step {progress.step}.")
        if _has_another_optimizer(experiment, checkpoint):
            log.info("The optimizer is another one, so it starts with no state.")
        for change in self.changes:
            log.info(f"Changed: {change}")
        if progress.best and (rescored := scoring_changes(experiment, checkpoint)):
            log.info(
                f"The scores so far no longer compare with those to come ({some(rescored)} changed), so the best is "
                "chosen anew."
            )
            progress.best, progress.evaluations_since_best = None, 0
        _warn_of_a_jump(experiment, Config.of(checkpoint.config), self._run)
        if any(under(change.key, "trainer.device", "trainer.threads", "ranks") for change in self.changes):
            log.info(
                "The hardware settings changed, so the result may differ from an unbroken run's in rounding and random "
                "draws."
            )

    def _ingredients(self, config: Config, fingerprints: Fingerprints) -> Ingredients:
        if self._review is None:
            return replace(staleness.ingredients_of(config.settings, self._job.cwd), data=fingerprints)
        by_a_setting = any(under(change.key, "data") and change.key not in DATA_PATHS for change in self._start.changes)
        return staleness.continued(self._review, fingerprints, by_a_setting or self._start.forking)


def scoring_changes(experiment: Experiment, checkpoint: Checkpoint) -> list[str]:
    config = experiment.config
    keys = config.keys_with(Role.SCORING)
    if not config.entries.task.is_builtin:  # Any of its arguments may be one that it scores by.
        keys.append("task")
    if not config.entries.data.is_builtin:
        keys += keys_with(Role.SCORING)
    changed = [change.key for change in differences(checkpoint.config, config.settings) if under(change.key, *keys)]
    if checkpoint.data.fingerprint["val"] != experiment.data.fingerprints["val"]:
        changed.append("the validation data")
    return changed


def _warn_of_a_jump(experiment: Experiment, then: Config, run: RunDirectory) -> None:
    """The lr is a function of the step and the whole schedule, so a longer schedule takes it back up."""
    state = experiment.state
    last = max(0, state.progress.step - 1)
    before = build_schedule(then, build_clock(then, state.clock.pass_length))(last)
    after = state.schedule(last)
    if before and after and max(after / before, before / after) > _NOTABLE_JUMP:
        how = f"rises {after / before:,.1f}-fold" if after > before else f"falls {before / after:,.1f}-fold"
        log.warning(
            f"The lr {how} here, because the schedule changed. The result will not be that of a run that had these "
            "settings from its start. For a clean schedule, start anew: "
            f"{command('rerun', run.path)}"
        )
