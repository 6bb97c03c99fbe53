"""Reads the runs to compare from their folders."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.config.changes import significant
from runner.config.tree import Settings
from runner.errors import UserError
from runner.metrics import is_finite
from runner.status import SCORED, Status
from runner.storage.directory import SWEEP_FILE, RunDirectory, find_runs, read_sweep
from runner.storage.ingredients import Ingredients, read_ingredients


@dataclass(frozen=True)
class Record:
    """What a comparison knows about one run, or about a job of a sweep that has not started."""

    path: Path
    status: str  # This comes from the summary. A job that never started is pending or failed.
    settings: Settings  # the settings that define the experiment, by dotted key
    meta: dict[str, Any]
    summary: dict[str, Any]
    role: str = "run"  # A "run" or a "final" is compared, and a "trial" only tunes its arm.
    notes: str | None = None

    @property
    def seed(self) -> int:
        return self.settings.get("seed", 0)

    @property
    def fold(self) -> int | None:
        """The run's cross-validation fold, or None if the runner did not split its data into folds."""
        folds = self.meta["data"].get("folds") if "data" in self.meta else self.settings.get("data.folds")
        return self.settings.get("data.fold") if folds else None

    @property
    def sweep(self) -> dict[str, Any]:
        """The run's place in its sweep, as the run itself recorded it."""
        return self.meta.get("sweep", {})

    @cached_property
    def ingredients(self) -> Ingredients:
        return read_ingredients(self.path, self.meta)

    @cached_property
    def jackknife(self) -> dict[str, Any]:
        """The scores with each group of images left out. It is empty unless they were saved at the last step."""
        saved = RunDirectory(self.path).jackknife()
        return saved if saved.get("step") == self.summary.get("step") else {}

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        return RunDirectory(self.path).rows()

    @property
    def lr(self) -> float | None:
        lr = self.settings.get("optimizer.lr")
        return lr * self.settings.get("lr_scale", 1) if is_finite(lr) else None


def load_records(folders: Sequence[Path]) -> list[Record]:
    """Returns a record for each run in the folders, and for each job that their sweeps have yet to start.

    A run that cannot be read counts as failed. Superseded jobs are left out.
    """
    records, sweeps = [], {}
    for folder in folders:
        if (folder / SWEEP_FILE).is_file():
            sweeps[folder] = read_sweep(folder).get("jobs", {})
    for path in find_runs(folders, allow_none=bool(sweeps)):
        if path.parent not in sweeps:
            sweeps[path.parent] = read_sweep(path.parent).get("jobs", {})
        job, run = sweeps[path.parent].get(path.name, {}), RunDirectory(path)
        try:
            summary = run.summary()
            # The sweep saw the job fail, but the run may not have lived to record that.
            if job.get("error") and summary["status"] not in SCORED:
                summary |= {"status": Status.FAILED, "error": job["error"]}
            settings, meta = run.settings(), run.meta()
            role = job.get("role") or meta.get("sweep", {}).get("role", "run")
            records.append(
                Record(path, summary["status"], significant(settings), meta, summary, role, settings["notes"])
            )
        except UserError as error:
            records.append(Record(path, Status.FAILED, {}, {}, {"error": str(error)}))
    seen = {record.path for record in records}
    for folder, jobs in sweeps.items():
        if not any(folder.is_relative_to(given) for given in folders):
            continue  # Only single runs of this sweep were asked for.
        for name, job in jobs.items():
            if folder / name not in seen and job["role"] != "superseded":
                records.append(
                    Record(
                        folder / name,
                        Status.FAILED if job.get("error") else Status.PENDING,
                        {},
                        {},
                        {"error": job.get("error")},
                        job["role"],
                    )
                )
    return [record for record in records if record.role != "superseded"]
