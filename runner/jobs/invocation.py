"""Notes an invocation in the run's meta.json and config.yaml."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from runner.config.changes import Change
from runner.config.schema import Config
from runner.config.secrets import redact, redact_argument
from runner.jobs.job import Job
from runner.launch.slurm import command_token
from runner.storage import provenance
from runner.storage.directory import RunDirectory
from runner.storage.records import Invocation, Resume, SweepPlace
from runner.storage.upgrade import REVISION


def record_invocation(
    job: Job,
    config: Config,
    resolved: dict[str, str],
    resumed_at: int | None = None,
    changes: Sequence[Change] = (),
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
            **facts,
            resolved=resolved,
            resumes=[],
            changes=[],
            config_dirs=job.config_dirs,
            slurm=command_token(job.arguments),
            defaults_revision=REVISION if job.defaults_revision is None else job.defaults_revision,
        )
    else:
        meta = run.meta()
        resumes = [*meta.resumes, Resume(**asdict(invocation), step=resumed_at)]
        recorded = meta.changes_with(changes, resumed_at)
        run.update_meta(**facts, resolved=meta.resolved | resolved, resumes=resumes, changes=recorded)
    record_membership(job, run)
    run.write_settings(redact(config.settings))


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
