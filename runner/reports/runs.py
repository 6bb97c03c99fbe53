"""Reads the runs to compare from their folders."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from msgspec import structs

from runner.config.changes import significant
from runner.config.tree import Settings
from runner.errors import UserError
from runner.metrics import Metrics, is_finite
from runner.status import SCORED, Status
from runner.storage.directory import SWEEP_FILE, RunDirectory, find_runs, load_sweep
from runner.storage.ingredients import Ingredients
from runner.storage.records import Meta, Summary, SweepJob, SweepPlace

LR_KEYS = ("lr_scale", "optimizer.lr")  # A run's lr is their product.


@dataclass(frozen=True)
class SharedSet:
    """The images and classes on which `compare --on` has scored every run."""

    data: str
    split: str
    fingerprint: str
    images: int
    seen: int  # how many more it has, which are left out because a run was trained on them
    classes: list[str]
    unshared: list[str]  # the classes, of the data or of a run, that not every run knows


@dataclass(frozen=True)
class Rescoring:
    on: SharedSet
    jackknife: dict[str, list[float]]
    is_chosen: bool  # whether the run's own validation chose the scored checkpoint, and these may be its images


@dataclass(frozen=True)
class RunResult:
    """What a comparison knows about one run. A job that has not started, or cannot be read, has no settings."""

    path: Path
    summary: Summary
    settings: Settings = field(default_factory=dict)  # the settings that define the experiment, by dotted key
    meta: Meta = field(default_factory=lambda: Meta(defaults_revision=0))
    role: str = "run"  # A "run" or a "final" is compared, and a "trial" only tunes its arm.
    notes: str | None = None
    auto_accumulate: int | None = None  # the number of micro-batches, if trainer.accumulate=auto chose it
    rescoring: Rescoring | None = None  # With this, the summary holds the new scores, and not the run's own.

    @property
    def status(self) -> Status:
        return self.summary.status

    @property
    def is_trial(self) -> bool:
        return self.role == "trial"

    @property
    def failed_to_start(self) -> bool:
        """Whether the run failed before it had read its data and resolved its open values."""
        return self.status == Status.FAILED and not self.meta.data

    @property
    def seed(self) -> int:
        return self.settings.get("seed", 0)

    @property
    def fold(self) -> int | None:
        """The run's cross-validation fold, or None if the runner did not split its data into folds."""
        folds = self.meta.data.folds if self.meta.data else self.settings.get("data.folds")
        return self.settings.get("data.fold") if folds else None

    @property
    def lr(self) -> float | None:
        lr = self.settings.get("optimizer.lr")
        return lr * self.settings.get("lr_scale", 1) if is_finite(lr) else None

    @property
    def sweep(self) -> SweepPlace:
        """The run's place in its sweep, as the run itself recorded it. A run on its own has an empty one."""
        return self.meta.sweep or SweepPlace(name="", arm="", role="run")

    @property
    def images(self) -> dict[str, int]:
        """The number of images in each split."""
        return self.meta.data.images if self.meta.data else {}

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each split."""
        return self.meta.data.fingerprint if self.meta.data else {}

    def scored_images(self, split: str) -> str:
        """Returns what two runs share if they scored the same images, and their jackknives grouped those alike."""
        return f"{self.fingerprints.get(split)}{self.meta.data.groupings.get(split, '') if self.meta.data else ''}"

    @cached_property
    def ingredients(self) -> Ingredients:
        return RunDirectory(self.path).ingredients()

    @cached_property
    def jackknife(self) -> dict[str, Any]:
        """The scores with each group of images left out. It is empty unless they were saved at the last step."""
        if self.rescoring:
            return dict.fromkeys(("best", "last"), self.rescoring.jackknife)
        saved = RunDirectory(self.path).jackknife()
        return saved if saved.get("step") == self.summary.step else {}

    @cached_property
    def history(self) -> list[Metrics]:
        """The logged rows. A run that was scored anew has none, since its curves are of other images and classes."""
        return [] if self.rescoring else RunDirectory(self.path).rows()


def load_runs(folders: Sequence[Path]) -> list[RunResult]:
    """Returns the runs in the folders, and the jobs that their sweeps have yet to start, apart from superseded ones.

    A sweep's jobs come in the order in which it planned them.
    """

    @cache
    def jobs_of(folder: Path) -> dict[str, SweepJob]:
        sweep = load_sweep(folder) if (folder / SWEEP_FILE).is_file() else None
        return sweep.jobs if sweep else {}

    sweeps = [folder for folder in folders if (folder / SWEEP_FILE).is_file()]
    paths = find_runs(folders, allow_none=bool(sweeps))
    runs = {path: read_run(path, jobs_of(path.parent).get(path.name)) for path in paths}
    # If only single runs of a sweep were asked for, its other jobs are not wanted.
    sweeps += [path.parent for path in paths if any(map(path.parent.is_relative_to, folders))]
    for folder in dict.fromkeys(sweeps):
        for name, job in jobs_of(folder).items():
            summary = Summary(Status.FAILED if job.error else Status.PENDING, error=job.error)
            meta = Meta(defaults_revision=0, sweep=SweepPlace(folder.name, job.arm, job.role))
            runs.setdefault(folder / name, RunResult(folder / name, summary, meta=meta, role=job.role))
    homes = {home: index for index, home in enumerate(dict.fromkeys(path.parent for path in runs))}
    planned = {home / name: index for home in homes for index, name in enumerate(jobs_of(home))}
    ordered = sorted(runs.values(), key=lambda run: (homes[run.path.parent], planned.get(run.path, len(planned))))
    return [run for run in ordered if run.role != "superseded"]


def read_run(path: Path, job: SweepJob | None = None) -> RunResult:
    """Reads one run, with what its sweep knows of it as `job`. A run that cannot be read counts as failed."""
    directory = RunDirectory(path)
    try:
        summary, settings, meta = directory.summary(), directory.settings(), directory.meta()
    except UserError as error:
        return RunResult(path, Summary(Status.FAILED, error=str(error)))
    if job and job.error and summary.status not in SCORED:  # The run may not have lived to record its failure.
        summary = structs.replace(summary, status=Status.FAILED, error=job.error)
    place = job or meta.sweep
    role = place.role if place else "run"
    chosen = settings["trainer"]["accumulate"] if "trainer.accumulate" in meta.resolved else None
    return RunResult(path, summary, significant(settings), meta, role, settings["notes"], chosen)
