"""The notes that an invocation leaves about itself: meta.json, the early log and a profile."""

import logging
import os
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from runner.config.changes import Change
from runner.config.secrets import redact, redact_argument
from runner.config.tree import Settings, flatten
from runner.jobs.job import Job
from runner.storage import provenance
from runner.storage.directory import RunDirectory

log = logging.getLogger(__name__)


def code_of(settings: Settings) -> str:
    learning = {key: value for key, value in settings.items() if key != "logger"}
    return provenance.code_fingerprint(value for key, value in flatten(learning).items() if key.endswith("_target_"))


def record_start(
    job: Job,
    settings: Settings,
    run: RunDirectory,
    facts: dict[str, Any],
    resuming: bool = False,
    step: int = 0,
    changes: Sequence[Change] = (),
) -> None:
    invocation = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "command": [redact_argument(argument) for argument in job.arguments],
        "cwd": os.getcwd(),
        "versions": provenance.versions(),
        "git": provenance.git_state(),
    }
    entries = facts | {"code": code_of(settings), "choices": job.choices}
    if resuming:
        meta = run.meta()
        entries["resumes"] = [*meta.get("resumes", []), invocation | {"step": step}]
        entries["changes"] = [
            *meta.get("changes", []),
            *(asdict(change) | {"step": step} for change in changes),
        ]
    else:
        entries |= invocation | {"resumes": [], "changes": []}
    run.update_meta(**entries)
    record_membership(job, run)
    run.write_settings(redact(settings))


def record_membership(job: Job, run: RunDirectory) -> None:
    """Also for a job that is over: its arm's name changes when the sweep gains an axis."""
    if job.sweep:
        membership = {"name": job.sweep.directory.name, "arm": job.sweep.arm, "role": job.sweep.role}
        if run.meta().get("sweep") != membership:
            run.update_meta(sweep=membership)


@contextmanager
def early_log() -> Iterator[list[logging.LogRecord]]:
    """Keeps what is logged during set-up, when train.log cannot exist yet."""
    handler = BufferingHandler(10_000)
    logging.getLogger("runner").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("runner").removeHandler(handler)


def profiled(batches: Iterator[Any], trace: Path) -> Generator[Any, None, None]:
    """Passes the batches on, and traces up to five steps after two of warm-up."""
    from torch import profiler

    def export(profile: Any) -> None:
        profile.export_chrome_trace(str(trace))
        log.info(f"Wrote a profiler trace to {trace}. Perfetto or chrome://tracing opens it.")

    with profiler.profile(
        schedule=profiler.schedule(wait=0, warmup=2, active=5, repeat=1), on_trace_ready=export
    ) as profile:
        for batch in batches:
            yield batch
            profile.step()
