"""From what a reader found to the splits that a run uses."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from runner.data.checks import damaged_images, identical_images, shared_groups, thin_classes
from runner.data.copies import merged_keys, originals_of
from runner.data.folds import with_fold_held_out
from runner.data.splits import Source, Split, numbered
from runner.data.subsets import fixed_subset, hold_out
from runner.errors import Problem, UserError

log = logging.getLogger(__name__)

_SHOWN_ERRORS = 10


@dataclass(frozen=True)
class Splitting:
    """The data keys that say which of the images each split uses."""

    val_fraction: float
    eval_subset: float | None
    skip_unreadable: bool = False
    split_by: str | None = None
    folds: int | None = None
    fold: int | None = None
    pixel_max: int | None = None
    group_copies: bool = False


@dataclass
class Data:
    classes: list[str]
    splits: dict[str, Split]
    problems: list[Problem]
    skipped: int  # unreadable images that were left out
    unsplit: str | None  # the fingerprint of data that came with no splits, from before any was held out
    folds: int | None = None
    pool: str | None = None  # the fingerprint of the images that were dealt into folds

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {name: split.fingerprint() for name, split in self.splits.items()}

    @cached_property
    def content_keys(self) -> dict[str, np.ndarray]:
        return {name: keys for name, split in self.splits.items() if (keys := split.content_keys()) is not None}

    def description(self) -> dict[str, Any]:
        images = {name: len(split) for name, split in self.splits.items()}
        return {
            "fingerprint": self.fingerprints,
            "unsplit": self.unsplit,
            "images": images,
            "classes": len(self.classes),
            "skipped_images": self.skipped,
        } | (
            {"folds": self.folds, "pool": self.pool, "classes_not_in_fold": self._classes_not_in_fold()}
            if self.folds
            else {}
        )

    def _classes_not_in_fold(self) -> int:
        train, val = self.splits["train"], self.splits["val"]
        return int(((train.class_counts() > 0) & (val.class_counts() == 0)).sum()) if train.label_kind else 0

    def as_fingerprinted(self, recorded: dict[str, Any]) -> "Data":
        """Returns the data with numbers for its classes' names, if that is how the `recorded` description knew it."""
        then = recorded.get("fingerprint")
        if self.splits["train"].label_kind != "objects" or then in (None, self.fingerprints):
            return self
        classes = numbered(recorded.get("classes", 0))
        try:
            splits = {name: split.with_classes(classes, name) for name, split in self.splits.items()}
        except UserError:
            return self
        renamed = replace(self, classes=classes, splits=splits)
        return renamed if renamed.fingerprints == then else self

    def log_problems(self) -> None:
        for problem in self.problems:
            log.log(logging.INFO if problem.level == "info" else logging.WARNING, problem.message)

    def raise_errors(self) -> None:
        errors = [problem.message for problem in self.problems if problem.level == "error"]
        if errors:
            more = (
                [f"... and {len(errors) - _SHOWN_ERRORS} more. `check` lists them all."]
                if len(errors) > _SHOWN_ERRORS
                else []
            )
            raise UserError("\n".join(errors[:_SHOWN_ERRORS] + more))


def assemble(
    source: Source,
    options: Splitting,
    *,
    thorough: bool = False,
    classes: list[str] | None = None,
    only: str | None = None,
) -> Data:
    """Holds out validation data if there is none, matches classes by name and runs the checks.

    To score a trained model, give its `classes` and the `only` split that is wanted.
    """
    splits, problems = dict(source.splits), list(source.problems)
    if classes is None and "train" not in splits:
        raise UserError(
            f"The data has no training split, only {' and '.join(splits) or 'unlabelled images'}. Check data.root."
        )
    pool = None
    if options.folds and "train" in splits and only != "test":
        pool = splits["train"]
        if "val" in splits:
            pool = pool.joined(splits["val"].with_classes(pool.classes, "val"))
        splits["train"], splits["val"] = with_fold_held_out(
            pool, options.folds, options.fold or 0, _keys(pool, options, problems)
        )
        share = f"{len(splits['val']):,} of the {len(pool):,} images"
        problems.append(Problem("info", f"Fold {options.fold or 0} of {options.folds} validates, with {share}."))
    elif "val" not in splits and "train" in splits and only != "test":
        splits["train"], splits["val"] = _with_validation(splits["train"], options, problems)
        problems.append(
            Problem(
                "info",
                f"The data has no validation split, so {len(splits['val'])} training images are held out as one.",
            )
        )
    if only is not None and only not in splits:
        raise UserError(f"The data has no {only} split, only {' and '.join(splits)}.")
    classes = classes or splits["train"].classes
    names = [name for name in ("train", "val", "test") if name in splits and only in (None, name)]
    splits = {name: splits[name].with_classes(classes, name) for name in names}

    skipped, skip_unreadable = 0, options.skip_unreadable
    for name, split in splits.items():
        if split.store:
            split.store.white = options.pixel_max
        # Skipping decodes everything first, so that the data's length never changes in mid-run.
        damaged = damaged_images(split.store, thorough or skip_unreadable, split.stated_size) if split.store else {}
        if skip_unreadable and damaged:
            splits[name] = split.take(np.setdiff1d(np.arange(len(split)), list(damaged)))
            skipped += len(damaged)
            problems.append(Problem("warning", f"{len(damaged)} unreadable image(s) of {name} are skipped."))
        hint = "" if skip_unreadable else " Mend it, or set data.skip_unreadable=true."
        problems += [
            Problem("warning" if skip_unreadable else "error", f"{reason}{hint}") for reason in damaged.values()
        ]
    problems += (
        thin_classes(splits, "val" in source.splits and not options.folds)
        + identical_images(splits)
        + shared_groups(splits)
    )
    if options.eval_subset and "val" in splits:
        splits["val"] = fixed_subset(splits["val"], options.eval_subset)
    unsplit = source.splits["train"].fingerprint() if only is None and list(source.splits) == ["train"] else None
    return Data(
        classes, splits, problems, skipped, unsplit, options.folds, None if pool is None else pool.fingerprint()
    )


def _keys(split: Split, options: Splitting, problems: list[Problem]) -> np.ndarray | None:
    """Returns a number for each image, which those share that must stay on one side of a split."""
    keys = split.content_keys()
    if options.group_copies and keys is not None and split.store and (originals := originals_of(split.store.names)):
        keys = merged_keys(keys, originals)
        message = (
            f"By their names, the {len(split):,} images are Roboflow's copies of {len(set(originals)):,} photographs. "
            "The copies of each stay on one side of the split, unless data.group_copies=false."
        )
        problems.append(Problem("info", message))
    return keys


def _with_validation(train: Split, options: Splitting, problems: list[Problem]) -> tuple[Split, Split]:
    if train.groups is None:
        by_content = options.split_by != "path" and train.store is not None
        return hold_out(train, options.val_fraction, _keys(train, options, problems) if by_content else None)
    folds = max(2, min(round(1 / options.val_fraction), len(np.unique(train.groups))))
    return with_fold_held_out(train, folds, 0, _keys(train, options, problems))
