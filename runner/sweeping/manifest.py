"""sweep.json: how to repeat the sweep, and which folder holds which job."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.config.changes import DATA_PATHS, ONE_TIME, RESOLVED, chosen_before, data_place, identity
from runner.config.overrides import OUTPUT_PATHS, key_of
from runner.config.secrets import redact_argument
from runner.config.tree import Settings, get
from runner.errors import UserError
from runner.storage.directory import SWEEP_FILE, RunDirectory, find_runs, read_sweep
from runner.storage.files import write_json
from runner.storage.format import FORMAT_VERSION
from runner.storage.ingredients import read_ingredients
from runner.storage.weight_files import same_weights, weight_digests
from runner.sweeping.plan import Point
from runner.text import file_stem


def lasting(overrides: Iterable[str]) -> list[str]:
    """As they are saved: without credentials, and without those that hold for one invocation or one place."""
    return [redact_argument(line) for line in overrides if key_of(line) not in (*ONE_TIME, *OUTPUT_PATHS)]


class Manifest:
    def __init__(self, directory: Path, command: dict[str, Any], new_defaults: list[str], keep_planned: bool) -> None:
        """Jobs that an earlier command planned and never started are no longer waited for, unless `keep_planned`."""
        saved = read_sweep(directory)
        self._directory = directory
        self.notes: dict[str, Any] = saved.get("notes", {})  # what a strategy must find again
        self._header = {"format_version": FORMAT_VERSION, "command": command, "new_defaults": new_defaults}
        self.jobs: dict[str, dict[str, Any]] = {
            name: job
            for name, job in (saved.get("jobs") or _jobs_on_disk(directory)).items()
            if (directory / name / "meta.json").exists() or (keep_planned and "overrides" in job)
        }
        self._folders: dict[str, list[str]] = {}
        for name, job in self.jobs.items():
            self._folders.setdefault(job["identity"], []).append(name)
        self._earlier = list(self.jobs)
        self._placed: set[str] = set()
        self._saved: dict[tuple[str, ...], dict[str, dict[str, Settings]]] = {}

    def place(self, point: Point, role: str, tuned: Settings) -> str:
        """The job's folder. A job keeps it when the sweep grows, although what varies has then changed."""
        key, data, seed = identity(point.config.settings), data_place(point.config.settings), point.config.seed
        twins = self._folders.setdefault(key, [])
        if not twins:
            for older in self._holding(point):
                self._folders[self.jobs[older]["identity"]].remove(older)
                self.jobs[older]["identity"] = key
                twins.append(older)
        name = next((name for name in twins if self.jobs[name]["data"] == data), None)
        if name is None and len(twins) == 1 and not point.varied.keys() & DATA_PATHS:
            name = twins[0]  # the data has moved; the run's fingerprint tells whether it is the same
        if name is None:
            parts = [f"{k}={v}" for k, v in point.varied.items()]
            name = file_stem(",".join(["trial"] * (role == "trial") + parts) or "run", limit=150)
            if name in self.jobs and self.jobs[name]["seed"] != seed:
                name = f"{name},seed={seed}"
            # Two values can give one name: 0.1234567 and 0.1234568, or Cat and cat on some disks.
            if name.casefold() in self._placed or (role == "final" and name in self.jobs):
                name = f"{name},{key[:4]}{data[:4]}"
            if name in self.jobs:  # a changed setting, which the job refuses or records
                self._folders[self.jobs[name]["identity"]].remove(name)
            twins.append(name)
        self._placed.add(name.casefold())
        self.jobs[name] = {"identity": key, "data": data, "seed": seed, "role": role, "arm": point.arm}
        if role == "run":  # so that a later command can finish it
            self.jobs[name]["overrides"] = lasting(point.overrides)
        else:
            self.jobs[name]["tuned"] = tuned
        return name

    def _holding(self, point: Point) -> list[str]:
        """The jobs whose saved settings are the point's. Their hashes differ if keys were added or weights moved."""
        wanted, found = point.config.settings, []
        loose = (*RESOLVED, *weight_digests(wanted, os.getcwd())) if self._earlier else ()
        for name, saved in self._saved_by(loose).get(identity(wanted, without=loose), {}).items():
            # An open value fits whatever was chosen, so where such a key varies it cannot tell the arms apart.
            if name.casefold() in self._placed or (point.varied.keys() & loose and self.jobs[name]["arm"] != point.arm):
                continue
            moved = {key: get(saved, key) for key in same_weights(read_ingredients(self._directory / name, {}), wanted)}
            if identity(point.config.with_values(chosen_before(wanted, saved) | moved).settings) == identity(saved):
                found.append(name)
        return found

    def _saved_by(self, loose: tuple[str, ...]) -> dict[str, dict[str, Settings]]:
        """The earlier jobs' settings, by their identity without these keys."""
        if loose not in self._saved:
            found = self._saved.setdefault(loose, {})
            for name in self._earlier:
                with suppress(UserError):  # that job reports its damage when it is run
                    saved = RunDirectory(self._directory / name).settings()
                    found.setdefault(identity(saved, without=loose), {})[name] = saved
        return self._saved[loose]

    def has_started(self, role: str) -> bool:
        return any(self.jobs[name]["role"] == role for name in self._earlier)

    def others(self) -> dict[str, dict[str, Any]]:
        """The jobs that count, and that this command has not asked for."""
        jobs = self.jobs.items()
        return {name: job for name, job in jobs if name.casefold() not in self._placed and job["role"] != "superseded"}

    def holds(self, name: str, point: Point) -> bool:
        return self.jobs[name]["identity"] == identity(point.config.settings) or name in self._holding(point)

    def supersede(self, is_outdated: Callable[[Settings], bool]) -> None:
        """Deciding jobs of an earlier tuning stay on disk, but no longer count."""
        for name, job in self.others().items():
            if job["role"] == "final" and is_outdated(job):
                job["role"], run = "superseded", RunDirectory(self._directory / name)
                run.update_meta(sweep=run.meta().get("sweep", {}) | {"role": "superseded"})

    def save(self) -> None:
        write_json(self._directory / SWEEP_FILE, self._header | {"notes": self.notes, "jobs": self.jobs})


def _jobs_on_disk(directory: Path) -> dict[str, dict[str, Any]]:
    """If sweep.json is lost, each run still knows its place."""
    jobs = {}
    for path in find_runs([directory], allow_none=True):
        run = RunDirectory(path)
        with suppress(UserError):
            if path.parent == directory and (place := run.meta().get("sweep")):
                saved = run.settings()
                tuned = {key: get(saved, key) for key in place.get("untuned", ())}
                jobs[path.name] = {"identity": "", "data": data_place(saved), "seed": saved["seed"], "tuned": tuned}
                jobs[path.name] |= {"role": place["role"], "arm": place["arm"]}
    return jobs
