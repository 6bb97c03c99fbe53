"""Notes an invocation in the run's meta.json and config.yaml."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict, replace

from runner.config.changes import Change, differences
from runner.config.schema import Config
from runner.config.secrets import redact, redact_argument
from runner.config.tree import Settings
from runner.jobs.job import Job
from runner.launch.slurm import command_token
from runner.storage import provenance
from runner.storage.directory import RunDirectory
from runner.storage.records import FormerSettings, Invocation, Resume, SweepPlace
from runner.storage.upgrade import REVISION


def record_invocation(
    job: Job,
    config: Config,
    resolved: dict[str, str],
    resumed_at: int | None = None,
    changes: Sequence[Change] = (),
    /,
    **facts: Any,
) -> None:
    """`resumed_at` is the step from which a stored run goes on, and `facts` are further fields of Meta."""
    run = RunDirectory(job.directory)
    invocation = Invocation(
        time=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        command=[redact_argument(argument) for argument in job.arguments],
        cwd=job.cwd,
        versions=provenance.versions(),
        git=provenance.git_state(),
    )
    facts |= {"runner_code": provenance.runner_digest(), "choices": job.choices}
    if resumed_at is None:
        run.update_meta(
            **asdict(invocation),
            **{"changes": [], "past": [], "shared_steps": 0} | facts,
            resolved=resolved,
            resumes=[],
            config_dirs=job.config_dirs,
            slurm=command_token(job.arguments),
            defaults_revision=REVISION if job.defaults_revision is None else job.defaults_revision,
        )
    else:
        meta = run.meta()
        resumes = [*meta.resumes, Resume(**asdict(invocation), step=resumed_at)]
        recorded = meta.changes_with(changes, resumed_at)
        facts["shared_steps"] = min(meta.shared_steps, resumed_at)
        past = _past_at(resumed_at, run, redact(config.settings), facts.get("ranks"))
        run.update_meta(**facts, resolved=meta.resolved | resolved, resumes=resumes, changes=recorded, past=past)
    record_membership(job, run)
    run.write_settings(redact(config.settings))


def _past_at(step: int, run: RunDirectory, settings: Settings, ranks: int | None) -> list[FormerSettings]:
    """Returns the former settings of a run that goes on from `step` with these. Any later steps are taken again."""
    meta, saved = run.meta(), run.settings()
    if not step and not meta.origin:
        return []
    past = [replace(former, until=min(former.until, step)) for former in meta.past]
    logs_alike = saved["trainer"]["log_every_steps"] == settings["trainer"]["log_every_steps"]
    if differences(saved, settings) or meta.ranks != ranks or not logs_alike:
        past.append(former_settings(step, saved, meta.ranks, settings))
    return past


def former_settings(until: int, settings: Settings, ranks: int | None, later: Settings) -> FormerSettings:
    return FormerSettings(until, {key: value for key, value in settings.items() if later.get(key) != value}, ranks)


def record_membership(job: Job, run: RunDirectory) -> None:
    """Call it also for a job that is over, because its arm's name changes when the sweep gains an axis."""
    meta, sweep = run.meta(), job.sweep
    if sweep:
        name = sweep.directory.name
        place = SweepPlace(name, sweep.arm, sweep.role, sweep.untuned, sweep.rounds, sweep.tuning, sweep.method)
        if meta.sweep != place:
            run.update_meta(sweep=place)
    if job.choices and not meta.choices:  # A rebuilt meta.json has lost them.
        run.update_meta(choices=job.choices)
