"""What meta.json, summary.json, sweep.json and a checkpoint hold. Importing this does not import torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from runner.config.changes import Change
from runner.config.tree import Settings
from runner.metrics import Metrics
from runner.status import Status
from runner.storage.files import Damaged, read_json, write_json
from runner.storage.upgrade import FORMAT_VERSION, Kind, upgrade

R = TypeVar("R", bound=Struct)
Weights = Literal["model", "ema"]


class LeftOut(Struct):
    """The images of a split that are not scored, because the weights had been trained on them."""

    fingerprint: str  # of the split with them
    marks: str  # a bit for each of its images, in hexadecimal


class DataDescription(Struct, kw_only=True, omit_defaults=True):
    """The data that a run trains on."""

    fingerprint: dict[str, str]  # by split
    unsplit: str | None  # the fingerprint of data that came with no splits, from before any was held out
    images: dict[str, int]  # by split
    classes: int
    skipped_images: int
    folds: int | None = None
    pool: str | None = None  # the fingerprint of the images that were dealt into folds
    classes_not_in_fold: int | None = None
    groupings: dict[str, str] = {}  # a digest of the groups of each scored split that has any
    left_out: dict[str, LeftOut] = {}  # by split

    @property
    def as_read(self) -> dict[str, str]:
        """The fingerprint of each split before any images were left out of it."""
        return self.fingerprint | {name: images.fingerprint for name, images in self.left_out.items()}


class Git(Struct):
    commit: str | None
    branch: str | None
    dirty: bool


class Invocation(Struct, kw_only=True):
    """One command that worked on a run. Its fields are empty in a meta.json that had to be rebuilt."""

    time: str | None = None
    command: list[str] = []
    cwd: str | None = None
    versions: dict[str, str] = {}
    git: Git | None = None


class Resume(Invocation, kw_only=True):
    step: int


class RecordedChange(Struct):
    """A setting, or an ingredient, that changed when the run stood at `step`."""

    key: str
    old: Any
    new: Any
    step: int


class FormerSettings(Struct, omit_defaults=True):
    """How a run trained up to a step, where that differs from how it went on."""

    until: int
    values: Settings  # by dotted key; a section is given whole
    ranks: int | None = None


class Origin(Struct):
    """Where a fork came from. The paths are those of the time, and nothing depends on them."""

    run: str  # the parent's folder
    step: int  # the last step that they share
    digest: str  # of the parent and its history up to that step, which all branches from there have in common
    root: str  # the folder of the first ancestor, which is no fork
    seed: int  # that ancestor's seed: forks with the same root are not independent, whatever their own seeds are
    wandb: str | None = None  # the parent's id on W&B


class Rounds(Struct, omit_defaults=True):
    """The rules of a sweep that adds seeds until it can decide."""

    margin: float | None
    seeds: list[int]  # the numbers of seeds at which the arms are compared
    baseline: str | None
    first_seed: int
    changed: bool = False  # whether the rules were changed after runs had started
    equivalence_seeds: int | None = None  # None takes the default that the sweep was made with.
    across: list[str] | None = None  # the keys that make blocks, besides data and budgets; with None, all arms compete
    alpha: float | None = None  # the level of each comparison; None divides the whole level equally among them


class Tuning(Struct):
    range_key: str  # the key that gave the trials' range
    edge: float  # the fraction of that range that counts as its end


class SweepPlace(Struct, omit_defaults=True):
    """A job's place in its sweep."""

    name: str  # of the sweep's folder
    arm: str  # what varies, without the seed
    role: str  # run, trial, final or superseded
    untuned: Settings = {}  # the arm's own value of each key that tuning has set
    rounds: Rounds | None = None
    tuning: Tuning | None = None
    method: str = ""  # the strategy's own sentences for the report


class Cut(Struct):
    """The score at which a tuning trial paused."""

    step: int
    value: float | None


class Receipt(Struct, omit_defaults=True):
    """What W&B's copy of a run holds. Without a `digest`, the copy may have gaps or repeated steps."""

    clean: bool  # whether the server has confirmed all of it
    rows: int = 0
    digest: str | None = None  # of those rows
    lines: int | None = None  # the rows, and the pictures and test scores between them; None if they were not counted
    status: str | None = None
    arm: str | None = None
    model: int | None = None  # the step of the uploaded checkpoint
    images: bool = False
    labels: str | None = None  # a digest of what a sweep's workspace reads from the config and the summary


class WandbRun(Struct, kw_only=True, omit_defaults=True):
    """Where a run goes on W&B, and what it is called there."""

    id: str
    project: str
    entity: str | None
    name: str
    group: str | None
    job_type: str | None
    tags: list[str]
    uploaded: Receipt | None  # None if nothing was ever sent
    notes: str | None = None
    sweep: str | None = None  # the id of the W&B sweep whose agent started the run
    swept: Settings = {}  # the values that the agent chose
    replaces: list[str] = []  # the ids of the run's earlier copies
    home: str | None = None  # the folder that owns the id, which tells a copy from the original
    uploads: list[str] = []  # a random mark for each start of an upload; the server holds the last writer's
    member_of: str | None = None  # the id of the runner's sweep that the server's copy names
    axes: list[str] = []  # the conditions under whose names its rows repeat the step


class Meta(Invocation, kw_only=True):
    """meta.json. The inherited fields describe the command that started the run."""

    defaults_revision: int  # of the built-in config files that the run was composed from
    choices: dict[str, str] = {}  # the option of each config group
    resolved: dict[str, str] = {}  # why each key that was left open has its value
    config_dirs: list[str] = []
    slurm: str | None = None  # names the command within its Slurm job
    runner_code: str | None = None  # a digest of the runner's source
    code: dict[str, str] = {}  # digests of code that ingredients.json does not cover, by what they cover
    # These stay empty if the run failed before it was built.
    data: DataDescription | None = None
    device: str | None = None
    ranks: int | None = None
    threads: int | None = None
    channels_last: bool = False
    emulated: bool = False  # whether 16-bit arithmetic ran in fp32
    tf32: list[str] = []  # the kinds of operation that ran in TF32
    cudnn_benchmark: bool = False

    resumes: list[Resume] = []
    changes: list[RecordedChange] = []
    past: list[FormerSettings] = []  # the earliest first
    origin: Origin | None = None  # None unless the run is a fork
    shared_steps: int = 0  # how many of its first steps a longer job of its sweep took for it
    sweep: SweepPlace | None = None
    cut: Cut | None = None
    wandb: WandbRun | None = None
    rebuilt: bool = False

    def changes_with(self, changes: Iterable[Change], step: int) -> list[RecordedChange]:
        return [*self.changes, *(RecordedChange(change.key, change.old, change.new, step) for change in changes)]


class Best(Struct):
    """The evaluation with the best monitored score."""

    step: int
    metric: str
    value: float
    selected: Weights
    metrics: Metrics


class Perf(Struct, omit_defaults=True):
    seconds: float
    phases: dict[str, float]  # seconds by phase
    peak_memory_mb: float
    peak_gpu_memory_mb: float = 0.0


class Trouble(Struct):
    """What kept a run that finished from training."""

    kind: Literal["blew_up", "zero_gradients", "all_skipped", "no_updates"]
    step: int  # at which it showed first
    what: str
    advice: str


class Summary(Struct):
    """summary.json. The defaults describe a run that has yet to write one."""

    status: Status = Status.RUNNING
    step: int = 0
    metrics: Metrics = {}  # each metric's last value
    best: Best | None = None
    perf: Perf | None = None
    error: str | None = None
    weights: str | None = None  # a digest of a finished run's last weights, with their average if it keeps one
    trouble: Trouble | None = None


class Climb(Struct):
    """A rise of the loss to several times its first value."""

    calm_step: int  # the last step before it with an ordinary loss
    calm_loss: float
    step: int  # the first step with so high a loss
    peak: float
    lasted: bool = False  # whether the loss was raised for two steps in a row, which one odd batch does not cause
    recovered: bool = False


class Trend(Struct):
    """What a diagnosis needs to know of all the steps so far."""

    first: float | None = None  # the first loss
    smoothed: float = 0.0
    lowest: float = 0.0  # of the smoothed loss
    calm_step: int = 0  # the last step whose loss was near that
    calm_loss: float = 0.0
    gradient_step: int = 0  # the last step whose gradient was not zero
    climb: Climb | None = None


class ProgressRecord(Struct):
    """Where a run stands. All of it is checkpointed, so a resumed run logs the same rows."""

    step: int = 0
    closed_step: int = 0  # the last step whose logging and evaluation are done
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    row_steps: int = 0  # steps since the last row
    row_sums: dict[str, float] = {}
    epoch_steps: int = 0
    epoch_sum: float = 0.0
    recent: list[Metrics] = []  # the step, loss, grad norm and loss scale of the last few steps
    trend: Trend = msgspec.field(default_factory=Trend)
    best: Best | None = None
    evaluations_since_best: int = 0
    latest: Metrics = {}  # each metric's last value
    watched: Metrics = {}  # what the watchers measured for the next row
    seconds: dict[str, float] = {}  # by phase
    seconds_at_row: dict[str, float] = {}
    peak_memory_mb: float = 0.0
    peak_gpu_memory_mb: float = 0.0

    def summary(self, status: Status, error: str | None = None) -> Summary:
        perf = Perf(sum(self.seconds.values()), self.seconds, self.peak_memory_mb, self.peak_gpu_memory_mb)
        return Summary(status, self.step, self.latest, self.best, perf, error)


class CheckpointHeader(Struct, kw_only=True):
    """All that evaluation and prediction need besides the weights, so that a checkpoint stands alone."""

    config: Settings
    classes: list[str]
    class_details: dict[str, Any]
    preprocessing: dict[str, Any]
    data: DataDescription
    channels_last: bool
    definition: dict[str, Any] | None = None  # describes a model that its config alone cannot build


class Checkpoint(CheckpointHeader, kw_only=True):
    """A checkpoint file. State dicts are typed as Any, so that msgspec hands them on with torch's own attributes."""

    defaults_revision: int
    step: int
    best: Best | None
    selected: Weights  # the weights that scored best
    model: Any
    ema: Any = None
    # Only last.pt has the rest.
    progress: ProgressRecord | None = None
    optimizer: Any = None
    scaler: Any = None
    ema_updates: int | None = None
    training_model: Any = None  # the weights that the optimizer trains, where they are not the evaluated ones

    @property
    def selected_weights(self) -> dict[str, Any]:
        return self.ema if self.selected == "ema" else self.model


class SweepCommand(Struct):
    overrides: list[str]
    config_dirs: list[str]
    config_name: str
    cwd: str
    slurm: str | None = None  # names the command within its Slurm job
    forked: bool = False  # whether its jobs are forks, which take their settings from their parents and not from this


class SweepJob(Struct, omit_defaults=True):
    identity: str  # a hash of the job's settings
    data: str  # a hash of its data's paths
    seed: int
    role: str
    arm: str
    overrides: list[str] = []  # of a job whose role is run, so that a later command can finish it
    tuned: Settings = {}  # the values that tuning set
    error: str | None = None


class Sweep(Struct, kw_only=True):
    """sweep.json."""

    command: SweepCommand | None = None  # None if the file was lost, and the rest is what the jobs know
    defaults_revision: int  # of the built-in config files that its jobs are composed from
    strategy: str = "grid"
    side_by_side: bool = True  # whether small jobs may run at once, on one thread each
    rounds: Rounds | None = None
    sobol_points: dict[str, list[list[float]]] = {}  # a study's points, by the keys that it tunes
    search_trials: list[dict[str, str]] = []
    config_files: dict[str, bool] = {}  # each that it has read, and whether it is a copied one of the user
    code: dict[str, str] = {}  # the fingerprint of each of the user's modules
    jobs: dict[str, SweepJob] = {}  # by the name of the job's folder


def parsed(document: object, record_type: type[R], path: Path) -> R:
    """Returns the record in a document of any format. `path` is the file that the document came from."""
    kind: Kind = record_type.__name__  # type: ignore[assignment]
    try:
        return msgspec.convert(upgrade(kind, document, path), record_type)
    except (msgspec.ValidationError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged ({error}).") from error


def read_record(path: Path, record_type: type[R]) -> R | None:
    """Returns None if there is no such file."""
    document = read_json(path)
    return parsed(document, record_type, path) if document else None


def as_document(record: Struct) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION} | msgspec.to_builtins(record)


def write_record(path: Path, record: Struct) -> None:
    write_json(path, as_document(record))
