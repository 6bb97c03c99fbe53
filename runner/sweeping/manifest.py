"""sweep.json: how to repeat the sweep, and which folder holds which job."""

from pathlib import Path
from typing import Any

from runner.config.changes import identity
from runner.runs.directory import FORMAT_VERSION, SWEEP_FILE, read_sweep
from runner.runs.files import write_json
from runner.sweeping.plan import Point
from runner.text import file_stem


class Manifest:
    def __init__(self, directory: Path, command: dict[str, Any]) -> None:
        self._path = directory / SWEEP_FILE
        self._command = command
        self.jobs: dict[str, dict[str, Any]] = read_sweep(directory).get("jobs", {})
        self._folders = {job["identity"]: name for name, job in self.jobs.items()}
        self._placed: dict[str, str] = {}

    def place(self, point: Point, role: str) -> str:
        """The job's folder. A job keeps it when the sweep grows, although what varies has then changed."""
        key = identity(point.settings)
        name = self._folders.get(key)
        if name is None:
            parts = [f"{k}={v}" for k, v in point.varied.items()]
            name = file_stem(",".join(["trial"] * (role == "trial") + parts) or "run", limit=150)
            # Two values can give one name: 0.1234567 and 0.1234568, or Cat and cat on some disks.
            if self._placed.get(name.casefold(), key) != key or (role == "final" and name in self.jobs):
                name = f"{name},{key[:6]}"
            if name in self.jobs:
                del self._folders[self.jobs[name]["identity"]]
        self._placed[name.casefold()] = key
        self._folders[key] = name
        self.jobs[name] = {"identity": key, "role": role, "arm": point.arm}
        return name

    def retire_others(self, role: str, keep: set[str]) -> None:
        """An earlier invocation's jobs of this role stay on disk, but no longer count."""
        for name, job in self.jobs.items():
            if job["role"] == role and name not in keep:
                job["role"] = "superseded"

    def forget_unstarted(self) -> None:
        """Jobs that an earlier command planned, and that this one does not, are no longer waited for."""
        self.jobs = {name: job for name, job in self.jobs.items() if (self._path.parent / name / "meta.json").exists()}
        self._folders = {job["identity"]: name for name, job in self.jobs.items()}

    def save(self) -> None:
        write_json(self._path, {"format_version": FORMAT_VERSION, "command": self._command, "jobs": self.jobs})
