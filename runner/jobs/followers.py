"""Finds the jobs of a sweep that may have their first steps in common. It imports no torch."""

import json
from collections.abc import Sequence
from dataclasses import replace

from runner.config.tree import get, without
from runner.jobs.job import Job
from runner.jobs.staleness import has_result
from runner.storage.directory import RunDirectory

OWN_KEYS = ("name", "trainer.epochs", "trainer.max_steps")  # Jobs that share steps differ in nothing else.
_FLAT_SCHEDULES = ("wsd", "constant")


def with_followers(jobs: Sequence[Job]) -> list[Job]:
    """Returns the jobs to start first. Each of the others follows the longest job that is otherwise like it."""
    families: dict[str, list[Job]] = {}
    for job in jobs:
        families.setdefault(_family(job), []).append(job)
    first = []
    for family in families.values():
        *shorter, longest = sorted(family, key=_length)
        started = [job for job in shorter if has_result(RunDirectory(job.directory))]
        first += [replace(longest, followers=[job for job in shorter if job not in started]), *started]
    return first


def _family(job: Job) -> str:
    settings, is_cut = job.config.settings, job.sweep is not None and job.sweep.cut is not None
    if get(settings, "scheduler.name") not in _FLAT_SCHEDULES or is_cut or RunDirectory(job.directory).meta().origin:
        return str(job.directory)
    if job.config.trainer.has_auto_length:  # It may be evaluated at other steps than a job of a given length.
        return str(job.directory)
    return json.dumps(without(settings, OWN_KEYS), sort_keys=True, default=str)


def _length(job: Job) -> tuple[int, int]:
    """Only the data tells how steps compare with epochs. A wrong guess shares fewer steps, and changes no result."""
    trainer = job.config.trainer
    return trainer.max_steps or 0, 0 if trainer.epochs == "auto" else trainer.epochs
