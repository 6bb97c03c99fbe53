"""A trained run, opened from its path alone."""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from runner.config import builtin
from runner.config.catalog import entry_of
from runner.config.changes import DATA_PATHS, RESOLVED, data_place
from runner.config.class_map import ClassMap, as_text
from runner.config.overrides import key_of, prepare
from runner.config.saved import reopen, require_secrets
from runner.config.schema import Config
from runner.config.tree import Settings, get, put, under
from runner.config.trust import foreign_code, require_trust
from runner.data.depth import levels_of
from runner.data.images import Levels
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.renaming import account_of, for_trained_classes, new_name
from runner.data.splits import Split
from runner.errors import UserError
from runner.inference.renaming import rename_outputs
from runner.loading.batches import EvalBatches
from runner.machine import available_cores
from runner.metrics import of_split
from runner.models.probe import Probe
from runner.setup.batches import Feeder, build_workers
from runner.setup.data import data_options, renames_of
from runner.setup.features import FeatureMaker, feature_loader, takes_features
from runner.setup.layout import channels_last, place_model
from runner.setup.model import trained_model
from runner.setup.sources import read_among
from runner.setup.state import build_task, build_torch_flags
from runner.storage.checkpoints import find_checkpoint, home_of, read_checkpoint
from runner.storage.directory import RunDirectory
from runner.storage.outputs import Outputs
from runner.storage.records import Checkpoint
from runner.tasks.builtin import BuiltinTask, adapt_model
from runner.tasks.task import Task
from runner.training import hardware
from runner.training.hardware import Placement
from runner.training.precision import Precision

log = logging.getLogger(__name__)

_SIZE_KEYS = ("data.image_size", "data.eval_size", "data.eval_crop", "data.max_size", "data.resize", "data.tile")
_USED_KEYS = (
    "allow_doubts",
    "data",
    "task",
    "model.options",
    "trainer.eval_amp",
    "trainer.device",
    "trainer.threads",
    "trainer.channels_last",
    "trainer.deterministic",
    "trainer.tf32",
    "trainer.cudnn_benchmark",
)


@dataclass
class Trained:
    file: Path
    checkpoint: Checkpoint
    config: Config
    model: nn.Module
    task: Task
    place: Placement
    channels_last: bool
    resized: bool  # The user asked for another image size.
    typed: list[str]  # the keys that the user has overridden
    trusted: bool
    former_names: Sequence[str] = ()  # the run's own names of classes, if the user has typed data.classes

    @property
    def classes(self) -> list[str]:
        return self.checkpoint.classes

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.checkpoint.preprocessing)

    @property
    def levels(self) -> Levels | None:
        return levels_of(get(self.config.settings, "data.pixel_min"), get(self.config.settings, "data.pixel_max"))

    @property
    def precision(self) -> Precision:
        return Precision(self.config.trainer.eval_amp, self.place.device)

    @property
    def uncalibrated(self) -> list[str]:
        """The validation scores that the task needs and the checkpoint lacks."""
        needed = self.task.calibration if isinstance(self.task, BuiltinTask) else ()
        return [name for name in needed if name not in _validation_scores(self.checkpoint)]

    def context(self, **options: Any) -> dict[str, Any]:
        """Returns what the task needs to put its outputs in the data's own terms."""
        return {"classes": self.classes, **self.checkpoint.class_details, **options}

    def renamed(self, names: ClassMap) -> "Trained":
        """Returns the run with its classes renamed, merged or dropped. The model itself changes."""
        if all(new_name(name, names) == name for name in self.classes):
            return self
        checkpoint = rename_outputs(self.model, self.task, self.checkpoint, names)
        # The class weights serve only training, and go by the former names.
        unweighted = {"task.class_weights": None} if get(self.config.settings, "task.class_weights") else {}
        task = build_task(self.config.with_values(unweighted), checkpoint.classes)
        return replace(self, checkpoint=checkpoint, task=task.calibrated(_validation_scores(checkpoint)))

    def for_split(self, name: str, split: Split, is_other_data: bool) -> "Trained":
        """Returns the run with a task that scores this split in full, and with no threshold that was fitted to it."""
        if not isinstance(self.task, BuiltinTask):
            return self
        is_elsewhere = data_place(self.config.settings) != data_place(self.checkpoint.config)
        task = self.task.on_validation() if name == "val" and not (is_other_data and is_elsewhere) else self.task
        if is_other_data and split.implied_settings({name: split}).keys().isdisjoint(self.typed):
            task = task.following(split)
            task.adapt_model(self.model, split.preprocessing(data_options(Sizes, self.config)))
        return replace(self, task=task)

    def outputs(self, command: str, overwrite: bool, given: Iterable[str] = ()) -> Outputs:
        """Returns a writer that spares this run, its data and the files that were `given` to the command."""
        home = home_of(self.file)

        def read(files: Sequence[Path]) -> list[Path]:
            configs = [self.config.settings, self.checkpoint.config]
            return read_among(files, configs, [home], itertools.chain([self.file], given), self.trusted)

        return Outputs(command, overwrite, read, home if RunDirectory(home).holds_run() else None)

    @contextmanager
    def running(self, split: Split, preprocessing: Preprocessing, cached: bool = False) -> Iterator[EvalBatches]:
        """Gives the split's batches, under training's thread count if this machine allows, so that they round alike.

        With `cached`, a probe gets its features as in training.
        """
        threads = min(self.config.trainer.threads or 1, available_cores())
        with (
            build_torch_flags(self.config, threads, training=False).applied(),
            closing(build_workers(self.config, self.place, len(split))) as workers,
        ):
            feeder = Feeder(self.config, preprocessing, self.task, self.place, workers, self.channels_last)
            batches = feeder.evaluation(split)
            if cached and isinstance(self.model, Probe) and not split.is_custom and takes_features(self.task):
                maker = FeatureMaker(feeder, self.model, self.checkpoint.definition)
                (features,) = maker.of({"uncached": split}).values()
                batches.loader = feature_loader(split, features, self.place.device)
            yield batches


def open_trained(
    run: Path, which: str = "best", overrides: Sequence[str] = (), trust: bool = False, config_dirs: Sequence[str] = ()
) -> Trained:
    run = run.expanduser().absolute()
    directory = RunDirectory(home_of(run))
    beside, cwd = (directory.settings(), directory.meta().cwd) if directory.holds_run() else ({}, None)
    require_trust(foreign_code(_for_inference(beside)), run, trust, cwd)
    file = find_checkpoint(run, which)
    checkpoint = read_checkpoint(file)
    saved = _for_inference(checkpoint.config)
    require_trust(foreign_code(saved), run, trust, cwd)

    for key in DATA_PATHS:  # The data may have moved since this checkpoint was saved.
        if get(beside, key):
            put(saved, key, get(beside, key))
    typed = [key_of(override) for override in prepare(overrides, sweeping=False)]
    config = _overridden(saved, overrides, typed, config_dirs)
    sizes = {"data.eval_size", *(key for key in typed if key in _SIZE_KEYS)}
    resized = any(get(config.settings, key) != get(checkpoint.config, key) for key in sizes)

    device = hardware.choose_device(config.trainer.device)
    layout = channels_last(config, device, checkpoint.channels_last)
    model = trained_model(config, checkpoint, file)
    place_model(model, device, layout)
    task = build_task(config, checkpoint.classes).calibrated(_validation_scores(checkpoint))
    adapt_model(task, model, None if resized else Preprocessing(**checkpoint.preprocessing))
    trained = Trained(file, checkpoint, config, model.eval(), task, Placement(device), layout, resized, typed, trust)
    return _with_typed_classes(trained) if any(under(key, "data.classes") for key in typed) else trained


def _with_typed_classes(trained: Trained) -> Trained:
    """Applies a typed data.classes after the run's own, to the data and to the model's classes alike."""
    own, typed = renames_of(trained.checkpoint.config), renames_of(trained.config.settings)
    if not typed:
        return trained
    further = for_trained_classes(typed, own)
    if account := account_of(trained.classes, further):
        log.info(f"In the model's answers, data.classes {account}.")
    whole = {old: None if new is None else further.get(new, new) for old, new in own.items()} | dict(typed)
    config = trained.config.with_values({"data.classes": as_text(whole)})
    return replace(trained, config=config, former_names=[*trained.classes, *own]).renamed(further)


def _overridden(saved: Settings, overrides: Sequence[str], typed: list[str], config_dirs: Sequence[str]) -> Config:
    """Returns the saved settings for one process on this machine, with the overrides of the `typed` keys."""
    if "data.root" in typed:  # Files that were named for the old data must not outvote the new root.
        saved["data"] |= {key: None for key in saved["data"] if f"data.{key}" in DATA_PATHS}
    if "data.image_size" in typed and "eval_size" in saved["data"]:  # Nor may an old crop outvote the new size.
        saved["data"]["eval_size"] = None
    saved["trainer"] |= {"device": "auto", "processes": 1, "sync_bn": False}
    saved["data"]["workers"] = None
    config, warnings = reopen(saved, overrides, config_dirs)
    warnings += [f"{key} has no effect on a trained model." for key in typed if not under(key, *_USED_KEYS)]
    for warning in warnings:
        log.warning(warning)
    # A key is open if the user has typed auto, or has chosen another option of its group.
    open_keys = [key for key in RESOLVED if under(key, "data", "task") and get(config.settings, key) == "auto"]
    if any(key in typed or (key in _SIZE_KEYS and not get(saved, key)) for key in open_keys):
        raise UserError("auto follows the weights or the data when a run starts. For a trained run, give the value.")
    config = config.with_values({key: get(saved, key) for key in open_keys})
    if any(under(key, "model") and not under(key, "model.options") for key in typed):
        raise UserError("A checkpoint fits only the model that it was trained with, so model cannot be overridden.")
    require_secrets(config.settings, "model", "task")
    return config


def _for_inference(saved: Settings) -> Settings:
    """Drops the components that only training uses, so that they need neither trust nor their libraries."""
    unused = {"optimizer": builtin.option("optimizer", "sgd"), "sampler": builtin.option("sampler", "epoch")}
    unused |= {"scheduler": builtin.option("scheduler", "constant"), "watch": {}, "logger": {}}
    settings: Settings = copy.deepcopy(saved | unused)
    if get(settings, "data.transforms") and entry_of("data", settings["data"]):
        settings["data"]["transforms"] = []
    return settings


def _validation_scores(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the latest validation scores of the checkpoint's weights. Only last.pt has the progress."""
    metrics = checkpoint.best.metrics if checkpoint.best else {}
    if checkpoint.progress:
        metrics = checkpoint.progress.latest
    return of_split(metrics, "val_ema" if checkpoint.selected == "ema" else "val")
