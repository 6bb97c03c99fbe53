"""Scores a trained run on a split."""

import logging
import shlex
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from runner.config.changes import DATA_PATHS
from runner.config.class_map import as_text
from runner.config.saved import require_secrets
from runner.config.schema import Config
from runner.config.tree import get
from runner.data.assembly import Data, Splitting, assemble, with_distinct_splits
from runner.data.preprocessing import Preprocessing, Sizes
from runner.data.renaming import require_classes, respelled
from runner.data.splits import Source, Split
from runner.errors import UserError, doubt, some
from runner.formats.downloads import download_folder
from runner.inference.load import Trained
from runner.metrics import Metrics
from runner.setup.data import data_options, past_training, read_source, renames_of
from runner.setup.sizes import require_eval_size
from runner.storage.checkpoints import home_of
from runner.tasks.kinds import require_fit
from runner.training.display import progress_bar
from runner.training.evaluation import plain_scores, predictions_of

log = logging.getLogger(__name__)


@dataclass
class Evaluation:
    trained: Trained
    name: str  # the split's name
    split: Split
    is_other_data: bool  # The split differs from the run's own.
    dataset: Any
    predictions: list[Any]
    scores: Metrics
    unknown_classes: dict[str, int] = field(default_factory=dict)  # the labels that the model cannot know, by class

    @property
    def metrics(self) -> Metrics:
        return {f"{self.name}/{name}": value for name, value in self.scores.items()}

    @property
    def context(self) -> dict[str, Any]:
        return self.trained.context(scores=self.scores)

    @cached_property
    def per_class(self) -> list[dict[str, Any]]:
        return self.trained.task.class_rows(self.predictions, self.dataset, self.context)


def evaluate_trained(trained: Trained, split_name: str) -> Evaluation:
    if split_name not in ("train", "val", "test"):
        raise UserError(f"The split is train, val or test, not {split_name!r}.")
    data, is_other = _load_data(trained, split_name)
    trained = trained if split_name == "val" else calibrated(trained)
    evaluation = scored(trained, split_name, data.splits[split_name], is_other)
    return replace(evaluation, unknown_classes=data.unknown_classes)


def calibrated(trained: Trained) -> Trained:
    """Returns the run with thresholds. If its checkpoint has none, they are chosen on validation."""
    if not trained.uncalibrated:
        return trained
    log.info("This run has recorded no threshold, so one is chosen on validation first.")
    try:
        scores = scored(trained, "val", *load_split(trained, "val")).scores
    except UserError as error:
        log.warning(f"The threshold is 0.5, since validation failed: {error}")
        scores = dict.fromkeys(trained.uncalibrated, 0.5)
    return replace(trained, task=trained.task.calibrated(scores))


def scored(trained: Trained, name: str, split: Split, is_other_data: bool) -> Evaluation:
    require_fit(trained.task, split)
    trained = trained.for_split(name, split, is_other_data)
    predictions = []
    preprocessing = preprocessing_for(trained, split)
    if trained.resized:
        log.info("The image size differs from training, so the score is not comparable with the recorded one.")
    with trained.running(split, preprocessing, cached=True) as batches, progress_bar(len(batches)) as bar:
        for predicted in predictions_of(trained.model, trained.task, batches, trained.precision, trained.place.world):
            predictions.append(predicted)
            bar.advance(bar.task_ids[0])
        scores = plain_scores(trained.task.score(predictions, batches.dataset))
    return Evaluation(trained, name, split, is_other_data, batches.dataset, predictions, scores)


def load_split(trained: Trained, split_name: str) -> tuple[Split, bool]:
    """Returns the split, and whether it differs from the run's own."""
    data, is_other = _load_data(trained, split_name)
    return data.splits[split_name], is_other


def _load_data(trained: Trained, split_name: str) -> tuple[Data, bool]:
    config, recorded = trained.config, trained.checkpoint.data
    require_secrets(config.settings, "data")
    elsewhere = any(get(config.settings, key) != get(trained.checkpoint.config, key) for key in DATA_PATHS)
    try:
        source = other_source(config, trained) if elsewhere else read_source(config)
    except UserError as error:
        hint = "" if elsewhere or not config.data.root else " If the data has moved, add data.root=PATH."
        raise UserError(f"{error}{hint}") from error
    options = data_options(Splitting, config)
    source = with_distinct_splits(source, options)

    if elsewhere and list(source.splits) == ["train"]:
        # Other data with no splits is scored whole, unless it is the training data in a new place.
        whole = source.splits["train"]
        if whole.fingerprint() != trained.checkpoint.data.unsplit:
            log.info(f"The data has no splits, so all of its {len(whole)} images are scored.")
            source = replace(source, splits={split_name: whole})
            options = replace(options, eval_subset=None, folds=None)
    split = partial(assemble, source, classes=trained.classes, only=split_name, cache=download_folder())
    data = split(options)
    is_own = data.fingerprints[split_name] == recorded.as_read.get(split_name)
    if not is_own and elsewhere and options.folds and "val" in source.splits:
        data = split(replace(options, folds=None))  # Other data keeps its own validation split.
    if trained.former_names:
        require_classes(renames_of(config.settings), [*data.read_classes, *trained.former_names])
    _name_unknown_classes(data, split_name, config.allow_doubts)
    data.raise_errors()
    data.log_problems()
    data = past_training(config, trained.checkpoint, home_of(trained.file)).unseen(data)
    is_other = data.fingerprints[split_name] != recorded.fingerprint.get(split_name)
    if is_other:
        # On other data that is the point. Where the user named none, the files have changed under the run.
        log.log(
            logging.INFO if elsewhere or trained.former_names else logging.WARNING,
            f"This {split_name} data differs from the run's own (its fingerprint changed), so the score is not "
            "comparable with the recorded one.",
        )
    data.splits[split_name].require_details(trained.checkpoint.class_details)
    return data, is_other


def _name_unknown_classes(data: Data, split_name: str, allow_doubts: bool) -> None:
    if not (unknown := data.unknown_classes):
        return
    if pair := respelled(unknown, data.absent_classes(split_name)):
        override = f"data.classes={as_text({pair[0]: pair[1]})}"
        message = f"The data's {pair[0]!r} may be the model's {pair[1]!r}, of which it has no sample."
        doubt(f"{message} If it is, add {shlex.quote(override)}.", allow_doubts, log)
    log.info(
        f"The model cannot know {some(list(unknown), 10)}, since it was trained on other classes. The score leaves out "
        f"their {sum(unknown.values()):,} label(s)."
    )


def other_source(config: Config, trained: Trained) -> Source:
    """Reads data in another place, which need not have the column that grouped the run's own."""
    column = get(config.settings, "data.group_column")
    if column in (None, "auto", "none") or column != get(trained.checkpoint.config, "data.group_column"):
        return read_source(config)
    try:
        return read_source(config)
    except UserError:
        return read_source(config.with_values({"data.group_column": "auto"}))


def preprocessing_for(trained: Trained, split: Split) -> Preprocessing:
    """Returns the run's preprocessing, at any other size that the user has asked for."""
    recorded = trained.preprocessing
    if not trained.resized and (recorded.is_known or split.store is None):
        return recorded
    if not recorded.is_known:
        raise UserError(
            "This run was trained on a dataset of your own, so the runner does not know how to prepare image files "
            "for it."
        )
    resized = split.preprocessing(data_options(Sizes, trained.config))
    resized = replace(resized, channels=recorded.channels).normalised_like(recorded)
    require_eval_size(trained.config, trained.model, resized, recorded.eval_size)
    return resized
