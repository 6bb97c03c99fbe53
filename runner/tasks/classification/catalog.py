"""The keys and entries of classification: its readers, its model families and its task. This imports no torch."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from runner.config.data_keys import POLICIES, DataKeys, DropLeaks, PhotoKeys, PreparedKeys, without_files
from runner.config.entries import ModelFamily, Reader, TaskEntry
from runner.config.keys import Fixed, IneffectiveKeys, Name, Open, Place, Scoring, SelectsData, Trait
from runner.config.model_keys import TRANSFORMERS, ModelKeys, Options, PoolingKeys
from runner.config.task_keys import TaskKeys
from runner.config.tree import Settings, get
from runner.config.values import BelowOne, Count, Factors, ListOf, Number, Text, Whole, Word, described
from runner.errors import UserError

if TYPE_CHECKING:
    from runner.config.schema import Config


class ClassData(DataKeys):
    """The keys of every reader of classes derive from these."""


class TensorKeys(ClassData, PreparedKeys):
    crop_padding: Whole
    drop_leaks: DropLeaks

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        needs_workers = self.workers == 0 or self.augment in POLICIES or self.transforms
        return [*super().ineffective(config), (not needs_workers, "data.workers", "on data that lives in memory")]


class DigitsKeys(TensorKeys):
    def ineffective(self, config: "Config") -> IneffectiveKeys:
        return super().ineffective(config) + without_files("digits")


class OwnPhotoKeys(ClassData, PhotoKeys):
    """The keys of a user's own reader, which need not take a root."""


class FolderKeys(OwnPhotoKeys):
    labels: SelectsData[Fixed[Annotated[Word[Literal["single", "multi"]] | None, Open(None)]]]

    def check(self, config: "Config") -> None:
        super().check(config)
        self.require_root()


class ShardKeys(FolderKeys):
    label_column: SelectsData[Name]


class TableKeys(ShardKeys):
    images: Place
    file_column: SelectsData[Name]
    split_column: SelectsData[Name]


class CustomKeys(ClassData):
    one_shape = False  # A user's items may have any shape.

    train: SelectsData[Any]
    val: SelectsData[Scoring[Any]]
    test: SelectsData[Any]

    def image_bytes(self) -> float:
        return 4 * super().image_bytes()  # A user's dataset is taken to send floats.

    def check(self, config: "Config") -> None:
        for split, node in {"train": self.train, "val": self.val, "test": self.test}.items():
            if get(node, "_target_") is None and (split != "test" or node is not None):
                raise UserError(f"data=custom needs data.{split} to be a node with a _target_ that builds a dataset.")

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        keys = "data.augment data.image_size data.val_fraction"
        return [(True, keys, "on custom datasets, which are used as they come")]


class ClassifierKeys(ModelKeys):
    """The keys of every family whose models give one score for each class derive from these."""


class MlpKeys(ClassifierKeys):
    widths: Annotated[ListOf[Count], Field(min_length=1)]
    dropout: BelowOne


class SmallCnnKeys(MlpKeys):
    depth: Annotated[Count | list[Count], described("a whole number of at least 1, or a list of them")]

    def check(self, config: "Config") -> None:
        if isinstance(self.depth, list) and len(self.depth) != len(self.widths):
            raise UserError(
                f"model.depth lists {len(self.depth)} stage(s), but model.widths lists {len(self.widths)}. "
                "Give a depth for each stage, or one number for all."
            )


class NamedClassifierKeys(ClassifierKeys):
    name: Text
    options: Options


class HubClassifierKeys(ClassifierKeys, PoolingKeys):
    pass


class ClassTaskKeys(TaskKeys):
    """The keys that classification shares with the multi-label task."""

    label_smoothing: BelowOne
    mixup_alpha: Number
    cutmix_alpha: Number
    mixup_off_epoch: Number | None
    cross_fit_thresholds: Scoring[bool]
    class_weights: Annotated[
        Word[Literal["balanced"]] | Factors | None,
        described("balanced, a mapping of class names to weights such as {rare: 5}, or null"),
        Trait.ANY_KEYS,
    ]

    def ineffective(self, config: "Config") -> IneffectiveKeys:
        return [(not (self.mixup_alpha or self.cutmix_alpha), "task.mixup_off_epoch", "without mixup or cutmix")]


class ClassificationKeys(ClassTaskKeys):
    def implied(self, config: "Config") -> Settings:
        follows = isinstance(config.data, FolderKeys) and config.data.labels == "multi"
        return {"task._target_": "runner.components.Multilabel"} if follows and config.entries.task.is_builtin else {}

    def check(self, config: "Config") -> None:
        metrics = "loss|top1|top5|macro_f1|balanced_accuracy"
        if isinstance(config.data, FolderKeys) and config.data.labels is None:
            metrics += "|mAP|micro_f1"  # Until the data is read, a multi-label metric may be right too.
        self.check_monitor(config, metrics, "val/top1, val/top5, val/macro_f1, val/balanced_accuracy, val/loss")


_FORMATS = "runner.formats"

ENTRIES = [
    Reader(file="_photos", keys=OwnPhotoKeys, shareable=False),
    Reader(f"{_FORMATS}.builtin.digits.digits", "digits", DigitsKeys, is_small=True),
    Reader(f"{_FORMATS}.builtin.fashion_mnist.fashion_mnist", "fashion_mnist", TensorKeys, is_small=True),
    Reader(f"{_FORMATS}.builtin.cifar.cifar10", "cifar10", TensorKeys, is_small=True),
    Reader(f"{_FORMATS}.builtin.cifar.cifar100", "cifar100", TensorKeys, is_small=True),
    Reader(f"{_FORMATS}.folders.image_folder", "image_folder", FolderKeys, format="class folders", is_general=True),
    Reader(f"{_FORMATS}.tables.label_table.label_table", "csv", TableKeys, format="a table of labels"),
    Reader(f"{_FORMATS}.shards.webdataset.webdataset", "webdataset", ShardKeys, format="WebDataset shards"),
    Reader(
        f"{_FORMATS}.shards.parquet.parquet", "parquet", ShardKeys, format="Parquet files", extra=("pyarrow", "parquet")
    ),
    Reader("runner.data.custom.custom_data", "custom", CustomKeys, shareable=False),  # A user's dataset may keep state.
    ModelFamily(
        "runner.models.small.small_cnn", "small_cnn", SmallCnnKeys, is_small=True, channels_last=True, fixed_graph=True
    ),
    ModelFamily("runner.models.small.mlp", "mlp", MlpKeys, is_small=True, fixed_graph=True),
    ModelFamily(
        "runner.models.classifiers.torchvision_classifier",
        "torchvision",
        NamedClassifierKeys,
        describe="runner.models.classifiers.describe_torchvision",
        channels_last=True,
        fixed_graph=True,
        shaped_by_weights=lambda model: model["name"] in ("googlenet", "inception_v3"),  # They transform their input.
    ),
    ModelFamily(
        "runner.models.classifiers.timm_classifier",
        "timm",
        NamedClassifierKeys,
        describe="runner.models.classifiers.describe_timm",
        channels_last=True,
        fixed_graph=True,
    ),
    ModelFamily(  # Its graph is not fixed, because some of these models drop whole layers at random.
        "runner.models.huggingface.huggingface_classifier",
        "huggingface",
        HubClassifierKeys,
        describe="runner.models.huggingface.describe_huggingface",
        extra=TRANSFORMERS,
        channels_last=True,
    ),
    TaskEntry(
        "runner.tasks.classification.task.Classification",
        "classification",
        ClassificationKeys,
        readers=ClassData,
        models=ClassifierKeys,
        recipe="probe",
        purpose="classify its images",
    ),
]
