"""What an invocation writes about itself in meta.json and config.yaml."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from runner.config.changes import Change
from runner.config.schema import Config
from runner.config.secrets import redact, redact_argument
from runner.jobs.job import Job
from runner.jobs.slurm import command_token
from runner.storage import provenance
from runner.storage.directory import RunDirectory


def record_start(
    job: Job,
    config: Config,
    run: RunDirectory,
    facts: dict[str, Any],
    resuming: bool = False,
    step: int = 0,
    changes: Sequence[Change] = (),
) -> None:
    invocation = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": [redact_argument(argument) for argument in job.arguments],
        "cwd": job.cwd,
        "versions": provenance.versions(),
        "git": provenance.git_state(),
    }
    entries = facts | {"runner_code": provenance.code_fingerprint([]), "choices": job.choices}
    if resuming:
        meta = run.meta()
        entries["resumes"] = [*meta.get("resumes", []), invocation | {"step": step}]
        entries["changes"] = [
            *meta.get("changes", []),
            *(asdict(change) | {"step": step} for change in changes),
        ]
    else:
        entries |= invocation | {
            "resumes": [],
            "changes": [],
            "new_defaults": job.new_defaults,
            "config_dirs": job.config_dirs,
        }
        entries |= {"slurm": token} if (token := command_token(job.arguments)) else {}
    run.update_meta(**entries)
    record_membership(job, run)
    run.write_settings(redact(config.settings))


def record_membership(job: Job, run: RunDirectory) -> None:
    """Also for a job that is over: its arm's name changes when the sweep gains an axis."""
    if job.sweep:
        membership = {"name": job.sweep.directory.name, "arm": job.sweep.arm, "role": job.sweep.role}
        membership |= {key: value for key in ("untuned", "rounds") if (value := getattr(job.sweep, key))}
        if run.meta().get("sweep") != membership:
            run.update_meta(sweep=membership)
    if job.choices and not run.meta().get("choices"):  # a rebuilt meta.json has lost them
        run.update_meta(choices=job.choices)
