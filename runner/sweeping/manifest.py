"""sweep.json: how to repeat the sweep, and which folder holds which job."""

from pathlib import Path
from typing import Any

from runner.config.changes import DATA_PATHS, data_place, identity
from runner.storage.directory import FORMAT_VERSION, SWEEP_FILE, read_sweep
from runner.storage.files import write_json
from runner.sweeping.plan import Point
from runner.text import file_stem


class Manifest:
    def __init__(self, directory: Path, command: dict[str, Any]) -> None:
        self._path = directory / SWEEP_FILE
        self._command = command
        self.jobs: dict[str, dict[str, Any]] = read_sweep(directory).get("jobs", {})
        # Jobs that an earlier command planned and never started are no longer waited for.
        self.jobs = {name: job for name, job in self.jobs.items() if (directory / name / "meta.json").exists()}
        self._folders: dict[str, list[str]] = {}
        for name, job in self.jobs.items():
            self._folders.setdefault(job["identity"], []).append(name)
        self._placed: set[str] = set()

    def place(self, point: Point, role: str) -> str:
        """The job's folder. A job keeps it when the sweep grows, although what varies has then changed."""
        key, data, seed = identity(point.config.settings), data_place(point.config.settings), point.config.seed
        twins = self._folders.setdefault(key, [])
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
        return name

    def retire_others(self, role: str, keep: set[str]) -> None:
        """An earlier invocation's jobs of this role stay on disk, but no longer count."""
        for name, job in self.jobs.items():
            if job["role"] == role and name not in keep:
                job["role"] = "superseded"

    def save(self) -> None:
        write_json(self._path, {"format_version": FORMAT_VERSION, "command": self._command, "jobs": self.jobs})
