"""Starts a run from a step of another one.

A fork is a resume whose checkpoint comes from somewhere else. It is first planted: its folder gets its records, and a
replay folder gets the parent's history and nearest checkpoint. From then on it needs nothing of the parent.
`catching_up` then replays the steps that are missing, and the run resumes as any other does.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.clock import pass_length_of
from runner.config.builtin import GROUPS
from runner.config.changes import Change, differences, fixed_keys
from runner.config.overrides import key_of
from runner.config.saved import reopen, require_secrets
from runner.config.schema import Config
from runner.config.secrets import redact
from runner.config.tree import Settings, get, merged, under
from runner.errors import UserError, some
from runner.jobs import staleness
from runner.jobs.invocation import former_settings, record_invocation
from runner.jobs.job import Job
from runner.jobs.past import Leg, Past
from runner.jobs.resume_rules import NO_REDO, compared
from runner.launch.ranks import is_rank
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.directory import RunDirectory
from runner.storage.ingredients import Ingredients
from runner.storage.records import Origin, Summary
from runner.terminal import command, shell_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fork:
    """A step of a parent, and all that a run takes from the parent to go on from there."""

    past: Past
    origin: Origin
    ingredients: Ingredients
    trained_images: tuple[bytes, bytes]

    @classmethod
    def at(cls, past: Past, step: int) -> "Fork":
        last = past.steps - past.diverged
        if step not in range(last + 1):
            how_far = f"diverged in step {past.steps}" if past.diverged else f"has taken {past.steps} steps"
            raise UserError(f"{past.path} {how_far}, so it cannot be forked at {step}. Choose --at from 0 to {last}.")
        meta, seed, path = past.meta, past.legs[0].settings["seed"], str(past.path)
        curve = [_without(row, "perf/", "test/") for row in past.rows if row["step"] <= step]
        # The time and the name tell parents apart even before their first row, and stay when the folder moves.
        digest = hashlib.sha256(json.dumps([meta.time, past.legs[-1].settings["name"], seed, step, curve]).encode())
        root, wandb = meta.origin.root if meta.origin else path, meta.wandb.id if meta.wandb else None
        return cls._of(past, Origin(path, step, digest.hexdigest()[:16], root, seed, wandb))

    @classmethod
    def again(cls, past: Past) -> "Fork":
        """Returns the fork that a stored run was made by. The run's own record stands in for its parent."""
        assert past.meta.origin is not None
        return cls._of(past, past.meta.origin)

    @classmethod
    def _of(cls, past: Past, origin: Origin) -> "Fork":
        run = RunDirectory(past.path, read_only=True)
        return cls(past, origin, run.ingredients(), (run.trained_images() or b"", run.trained_signatures() or b""))

    @property
    def leg(self) -> Leg:
        """What the parent went on with."""
        return self.past.leg_after(self.origin.step)

    def config(self, overrides: Sequence[str], config_dirs: Sequence[str]) -> tuple[Config, list[str]]:
        """Returns the settings that the parent went on with, changed by the overrides, and warnings about them."""
        saved = self.leg.settings
        own: Settings = {"notes": None, "trainer": {"threads": None, "processes": 1 if is_rank() else self.leg.ranks}}
        if get(saved, "logger.wandb.name"):
            own["logger"] = {"wandb": {"name": None}}
        requested, warnings = reopen(merged(saved, own), overrides, config_dirs)
        require_secrets(requested.settings, *GROUPS)
        return self.continued(requested), warnings

    def continued(self, requested: Config) -> Config:
        """Returns the config with what the parent chose for its open keys. It refuses what a fork cannot change."""
        if requested.redo_stale:
            raise UserError(NO_REDO)
        leg = self.leg
        config, _, guarded = compared(
            leg.settings, leg.ranks, requested, requested.trainer.ranks, lambda: self.ingredients
        )
        fixed = [key for key in fixed_keys(config.settings) if not under(key, "optimizer")]
        if refused := [change for change in guarded if under(change.key, *fixed, "init_from")]:
            raise UserError(
                "A fork goes on from its parent's weights and place in the data, so these cannot change:"
                + "".join(f"\n  {change}" for change in refused)
                + f"\nTo train with them from the start, give them to: {command('rerun', self.past.path)}"
            )
        step, total = self.origin.step, self._total_steps(config, guarded)
        if total is not None and (total < step or (total == step and guarded)):
            raise UserError(
                f"With these settings the run ends at step {total}, so a fork at step {step} has no step left. Fork it "
                "earlier, or lengthen it."
            )
        return config

    def _total_steps(self, config: Config, changes: Sequence[Change]) -> int | None:
        """Returns the fork's length, if that is known without its data. Otherwise it is checked after the replay."""
        trainer, batch = config.trainer, config.data.batch_size
        rows = [row for row in self.past.rows if row.get("epoch")]
        if trainer.max_steps or not rows or any(under(change.key, "data") for change in changes):
            return trainer.max_steps
        return trainer.clock(pass_length_of(rows[0], batch), batch).total_steps

    def check(self, job: Job) -> None:
        """Refuses a job whose folder holds another run, or a new one whose parent is stale."""
        from runner.jobs.job_data import todays_fingerprints

        run, parent = RunDirectory(job.directory), RunDirectory(self.past.path, read_only=True)
        if run.holds_run() and not job.config.restart:
            if (origin := run.meta().origin) is None or origin.digest != self.origin.digest:
                raise UserError(
                    f"{run.path} holds a run that is not a fork of {parent.path} as that is now, at step "
                    f"{self.origin.step}. Choose another name, or add restart=true to set it aside."
                )
            return
        config = Config.of(self.past.found_as_in(job.config.settings).legs[-1].settings)
        fingerprints = todays_fingerprints(config, job.invocation, parent)
        found = staleness.review(parent, config.settings, job.cwd, fingerprints)
        if found.data or (found.edits and not job.config.allow_changes):
            advice = "Put back what it was trained with, or train it again."
            if not found.data:
                advice += " If the edit does not alter its steps, add allow_changes=true, which records that."
            raise staleness.stale_error(f"{parent.path} is stale, so it was not forked. Since it ran:", [found], advice)

    def plant(self, job: Job) -> None:
        """Makes the job's folder a fork that has yet to start, unless it is one already. The caller holds its lock."""
        run, step, leg, meta = RunDirectory(job.directory), self.origin.step, self.leg, self.past.meta
        if not run.holds_run() or run.awaits_its_past():
            self._fill(job.replay_folder(self.origin))
        if run.holds_run():
            return
        settings = redact(job.config.settings)
        changes = differences(leg.settings, settings)
        if not job.sweep:
            log.info(f"Forking {shell_path(self.past.path)} at step {step}, with {_told(changes, job)}.")
        run.write_trained_images(*self.trained_images)
        run.write_ingredients(self.ingredients)
        earlier = [former for former in meta.past if former.until <= step]
        record_invocation(
            replace(job, defaults_revision=meta.defaults_revision, config_dirs=[*job.config_dirs, *meta.config_dirs]),
            job.config,
            meta.resolved,
            origin=self.origin,
            past=[*earlier, former_settings(step, leg.settings, leg.ranks, settings)],
            changes=[change for change in meta.changes_with(changes, step) if change.step <= step],
            data=meta.data,
            ranks=job.config.trainer.ranks,
        )
        run.write_summary(Summary(Status.PENDING))

    def _fill(self, folder: Path) -> None:
        """Gives the replay folder the parent's nearest checkpoint, and then the rows to check the replay against."""
        from runner.storage.checkpoints import Checkpoints

        history, step = RunDirectory(folder).history, self.origin.step
        if history.path.exists() or self.past.steps < step:
            return
        folder.mkdir(parents=True, exist_ok=True)
        if nearest := Checkpoints(self.past.path).at_or_before(step):
            Checkpoints(folder).start_from(*nearest)
        until = next(leg.until for leg in self.past.legs if leg.until >= step)
        history.rewrite(_without(row, "test/") for row in self.past.rows if row["step"] <= until)


def _told(changes: Sequence[Change], job: Job) -> str:
    """Returns the changes in words. An option that was chosen for a group stands for all the keys that it brings."""
    options = [line for line in job.arguments if key_of(line) in GROUPS and "=" in line and key_of(line) != "trainer"]
    others = [change for change in changes if not under(change.key, *map(key_of, options))]
    return some([*options, *others], 10) or "no change"


def _without(row: Metrics, *prefixes: str) -> Metrics:
    return {name: value for name, value in row.items() if not name.startswith(prefixes)}
