"""Keeps sweep.json, which says how to repeat the sweep and which folder holds which job."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from runner.config.changes import DATA_PATHS, ONE_TIME, RESOLVED, chosen_before, data_place, identity
from runner.config.overrides import OUTPUT_PATHS, key_of
from runner.config.secrets import redact_argument
from runner.config.tree import Settings, get
from runner.errors import UserError
from runner.jobs.staleness import code_of
from runner.storage.directory import SWEEP_FILE, RunDirectory, jobs_in, load_sweep
from runner.storage.records import Sweep, SweepCommand, SweepJob, write_record
from runner.storage.upgrade import REVISION
from runner.storage.weight_files import same_weights, weight_digests
from runner.sweeping.config_copies import read_ahead, write_copies
from runner.sweeping.plan import Plan, Point
from runner.text import file_stem


def lasting(overrides: Iterable[str]) -> list[str]:
    """Returns the overrides as they are saved: without credentials, and without those for one invocation or place."""
    return [redact_argument(line) for line in overrides if key_of(line) not in (*ONE_TIME, *OUTPUT_PATHS)]


class Manifest:
    """Jobs that an earlier command planned and never started are no longer waited for, unless `keep_planned`."""

    def __init__(self, plan: Plan, command: SweepCommand, strategy: str, keep_planned: bool) -> None:
        directory, composer = plan.directory, plan.composer
        revision = REVISION if composer.revision is None else composer.revision
        saved = load_sweep(directory) or Sweep(defaults_revision=revision)
        self.jobs = {
            name: job
            for name, job in (saved.jobs or _jobs_on_disk(directory)).items()
            if (directory / name / "meta.json").exists() or (keep_planned and job.overrides)
        }
        if saved.command:  # Without --trust the recorded folders were not searched, but a later command may need them.
            command = replace(command, config_dirs=list(dict.fromkeys(command.config_dirs + saved.command.config_dirs)))
        code = saved.code | code_of([point.config.settings for point in plan.arms.values()], [os.getcwd()]).digests
        self.sweep = replace(
            saved, command=command, defaults_revision=revision, strategy=strategy, code=code, jobs=self.jobs
        )
        read_ahead(composer)
        self._directory, self._files = directory, composer.files
        self._folders: dict[str, list[str]] = {}  # by the identity of their jobs
        for name, job in self.jobs.items():
            self._folders.setdefault(job.identity, []).append(name)
        self._stored = list(self.jobs)
        self._planned = {
            frozenset(job.overrides): name for name, job in self.jobs.items() if not (directory / name).exists()
        }
        self._placed: set[str] = set()
        self._settings: dict[tuple[str, ...], dict[str, dict[str, Settings]]] = {}

    def place(self, point: Point, role: str, tuned: Settings) -> str:
        """Returns the name of the job's folder. A job keeps it when the sweep grows, although what varies changes."""
        key, data, seed = identity(point.config.settings), data_place(point.config.settings), point.config.seed
        twins = self._folders.setdefault(key, [])
        if not twins:
            for stored in self._holding(point):
                self._folders[self.jobs[stored].identity].remove(stored)
                self.jobs[stored].identity = key
                twins.append(stored)
        name = next((name for name in twins if self.jobs[name].data == data), None)
        if name is None and len(twins) == 1 and not point.varied.keys() & DATA_PATHS:
            name = twins[0]  # The data has moved, and the run's fingerprint tells whether it is the same.
        if name is None:
            name = self._new_name(point, role, key[:4] + data[:4])
            if name in self.jobs:  # A setting has changed, which the job refuses or records.
                self._folders[self.jobs[name].identity].remove(name)
            twins.append(name)
        self._placed.add(name.casefold())
        overrides = lasting(point.overrides) if role == "run" else []
        self.jobs[name] = SweepJob(key, data, seed, role, point.arm, overrides, tuned)
        return name

    def _new_name(self, point: Point, role: str, suffix: str) -> str:
        def named(values: dict[str, object]) -> str:
            parts = ["trial"] if role == "trial" else []
            return file_stem(
                ",".join([*parts, *(f"{key}={values[key]}" for key in sorted(values))]) or "run", limit=150
            )

        name, seed = named({**point.varied}), point.config.seed
        if name in self.jobs and self.jobs[name].seed != seed:
            name = f"{name},seed={seed}"
        elif name not in self.jobs and role == "run" and any(job.seed != seed for job in self.jobs.values()):
            seeded = named({"seed": seed, **point.varied})  # The seed varies in the folder, if not in this command.
            name = name if seeded in self.jobs else seeded
        # Two values can give one name: 0.1234567 and 0.1234568, or Cat and cat on some disks.
        is_taken = name.casefold() in self._placed or (role == "final" and name in self.jobs)
        return f"{name},{suffix}" if is_taken else name

    def _holding(self, point: Point) -> list[str]:
        """Returns the stored jobs that are the point's. Their identities differ if keys were added or weights moved."""
        if not self._stored:
            return []
        if planned := self._planned.get(frozenset(lasting(point.overrides))):  # It has no settings on disk yet.
            return [planned]
        wanted, found = point.config.settings, []
        loose = (*RESOLVED, *weight_digests(wanted, os.getcwd()))
        for name, saved in self._settings_by(loose).get(identity(wanted, without=loose), {}).items():
            # An open value fits whatever was chosen, so where such a key varies it cannot tell the arms apart.
            if name.casefold() in self._placed or (point.varied.keys() & loose and self.jobs[name].arm != point.arm):
                continue
            ingredients = RunDirectory(self._directory / name).ingredients()
            moved = {key: get(saved, key) for key in same_weights(ingredients, wanted)}
            if identity(point.config.with_values(chosen_before(wanted, saved) | moved).settings) == identity(saved):
                found.append(name)
        return found

    def _settings_by(self, loose: tuple[str, ...]) -> dict[str, dict[str, Settings]]:
        """Returns the stored jobs' settings, by their identity without these keys."""
        if loose not in self._settings:
            found = self._settings.setdefault(loose, {})
            for name in self._stored:
                with suppress(UserError):  # That job reports its damage when it is run.
                    saved = RunDirectory(self._directory / name).settings()
                    found.setdefault(identity(saved, without=loose), {})[name] = saved
        return self._settings[loose]

    def has_started(self, role: str) -> bool:
        return any(self.jobs[name].role == role for name in self._stored)

    def others(self) -> dict[str, SweepJob]:
        """Returns the jobs that count, and that this command has not asked for."""
        jobs = self.jobs.items()
        return {name: job for name, job in jobs if name.casefold() not in self._placed and job.role != "superseded"}

    def holds(self, name: str, point: Point) -> bool:
        return self.jobs[name].identity == identity(point.config.settings) or name in self._holding(point)

    def supersede(self, is_outdated: Callable[[SweepJob], bool]) -> None:
        """Deciding jobs of an earlier tuning stay on disk, but no longer count."""
        for name, job in self.others().items():
            if job.role == "final" and is_outdated(job):
                job.role, run = "superseded", RunDirectory(self._directory / name)
                if place := run.meta().sweep:
                    run.update_meta(sweep=replace(place, role="superseded"))

    def save(self) -> None:
        """Writes sweep.json first, because that makes the folder a sweep's."""
        self.sweep.config_files |= dict.fromkeys(sorted(self._files.builtin), False)
        self.sweep.config_files |= dict.fromkeys(self._files.own, True)
        write_record(self._directory / SWEEP_FILE, self.sweep)
        write_copies(self._directory, self._files)


def _jobs_on_disk(directory: Path) -> dict[str, SweepJob]:
    """If sweep.json is lost, each run still knows its place."""
    jobs = {}
    for run in jobs_in(directory):
        with suppress(UserError):
            saved, place = run.settings(), run.meta().sweep
            assert place is not None
            tuned = {key: get(saved, key) for key in place.untuned}
            jobs[run.path.name] = SweepJob("", data_place(saved), saved["seed"], place.role, place.arm, tuned=tuned)
    return jobs
