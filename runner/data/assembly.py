"""Turns what a reader found into the splits that a run uses."""

import itertools
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from runner.data.checks import damaged_images
from runner.data.depth import set_levels
from runner.data.groups import copy_keys
from runner.data.splits import Implied, Source, Split, numbered
from runner.data.subsets import fixed_subset, hold_out, with_fold_held_out
from runner.errors import Problem, UserError, some
from runner.storage.records import DataDescription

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
    pixel_min: int | None = None
    pixel_max: int | str | None = None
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
    implied: Implied = field(default_factory=dict)  # what the files give to open keys

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {name: split.fingerprint() for name, split in self.splits.items()}

    @cached_property
    def content_keys(self) -> dict[str, np.ndarray]:
        return {name: keys for name, split in self.splits.items() if (keys := split.content_keys()) is not None}

    def content_digests(self) -> dict[str, str]:
        return {name: found for name, split in self.splits.items() if (found := split.content_digest())}

    def description(self) -> DataDescription:
        absent = None
        if self.folds:
            absent = int(((self.splits["train"].class_counts() > 0) & (self.splits["val"].class_counts() == 0)).sum())
        return DataDescription(
            fingerprint=self.fingerprints,
            unsplit=self.unsplit,
            images={name: len(split) for name, split in self.splits.items()},
            classes=len(self.classes),
            skipped_images=self.skipped,
            folds=self.folds,
            pool=self.pool,
            classes_not_in_fold=absent,
        )

    def as_fingerprinted(self, recorded: DataDescription | None) -> "Data":
        """Returns the data with numbers for its classes' names, if that is how the `recorded` description knew it."""
        if not recorded or recorded.fingerprint == self.fingerprints:
            return self
        classes = numbered(recorded.classes)
        try:
            splits = {name: split.with_classes(classes, name) for name, split in self.splits.items()}
        except UserError:
            return self
        renamed = replace(self, classes=classes, splits=splits)
        return renamed if renamed.fingerprints == recorded.fingerprint else self

    def log_problems(self) -> None:
        for problem in self.problems:
            log.log(logging.INFO if problem.level == "info" else logging.WARNING, problem.message)

    def raise_errors(self) -> None:
        errors = [problem.message for problem in self.problems if problem.level == "error"]
        if (hidden := len(errors) - _SHOWN_ERRORS) > 0:
            errors[_SHOWN_ERRORS:] = [f"... and {hidden} more. `check` lists them all."]
        if errors:
            raise UserError("\n".join(errors))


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
    implied = source.implied | set_levels(source, options.pixel_min, options.pixel_max, problems)
    pool = None
    if "train" in splits and only != "test":
        if options.folds:
            pool = splits["train"]
            if "val" in splits:
                pool = pool.joined(splits["val"].with_classes(pool.classes, "val"))
            splits["train"], splits["val"] = _with_fold(pool, options.folds, options, problems)
        elif "val" not in splits:
            splits["train"], splits["val"] = _with_validation(splits["train"], options, problems)
    if only is not None and only not in splits:
        raise UserError(f"The data has no {only} split, only {' and '.join(splits)}.")
    classes = classes or splits["train"].classes
    names = [name for name in ("train", "val", "test") if name in splits and only in (None, name)]
    matched = {name: splits[name].with_classes(classes, name) for name in names}
    splits = {name: _readable(split, name, options, thorough, problems) for name, split in matched.items()}
    skipped = sum(map(len, matched.values())) - sum(map(len, splits.values()))

    if empty := [name for name in names if not len(splits[name])]:
        problems += [Problem("error", f"The {name} split has no samples.") for name in empty]
    else:
        has_own_validation = "val" in source.splits and not options.folds
        problems += splits[names[0]].label_problems(splits, has_own_validation)
    problems += _leaks(splits)
    if options.eval_subset and "val" in splits:
        splits["val"] = fixed_subset(splits["val"], options.eval_subset)
    unsplit = source.splits["train"].fingerprint() if only is None and list(source.splits) == ["train"] else None
    return Data(
        classes, splits, problems, skipped, unsplit, options.folds, pool.fingerprint() if pool else None, implied
    )


def _readable(split: Split, name: str, options: Splitting, thorough: bool, problems: list[Problem]) -> Split:
    """Reports the split's damaged images. With `skip_unreadable`, it returns the split without them."""
    if not split.store:
        return split
    # Skipping decodes everything first, so that the data's length never changes in mid-run.
    damaged = damaged_images(split.store, thorough or options.skip_unreadable, split.stated_size)
    if damaged and options.skip_unreadable:
        problems.append(Problem("warning", f"{len(damaged)} unreadable image(s) of {name} are skipped."))
        problems += [Problem("warning", reason) for reason in damaged.values()]
        return split.take(np.setdiff1d(np.arange(len(split)), list(damaged)))
    problems += [Problem("error", f"{why} Mend it, or set data.skip_unreadable=true.") for why in damaged.values()]
    return split


def _with_fold(pool: Split, folds: int, options: Splitting, problems: list[Problem]) -> tuple[Split, Split]:
    fold = options.fold or 0
    train, val = with_fold_held_out(pool, folds, fold, copy_keys(pool, options.group_copies, problems))
    message = f"Fold {fold} of {folds} validates, with {len(val):,} of the {len(pool):,} images."
    problems.append(Problem("info", message))
    return train, val


def _with_validation(whole: Split, options: Splitting, problems: list[Problem]) -> tuple[Split, Split]:
    by_content = whole.groups is not None or (options.split_by != "path" and whole.store is not None)
    keys = copy_keys(whole, options.group_copies, problems) if by_content else None
    if whole.groups is None:
        train, val = hold_out(whole, options.val_fraction, keys)
    else:
        folds = max(2, min(round(1 / options.val_fraction), len(np.unique(whole.groups))))
        train, val = with_fold_held_out(whole, folds, 0, keys)
    message = f"The data has no validation split, so {len(val)} training images are held out as one."
    problems.append(Problem("info", message))
    return train, val


def _leaks(splits: dict[str, Split]) -> list[Problem]:
    """Returns a warning for each two splits that share images or groups, which inflates the later one's score."""
    pairs = list(itertools.combinations(splits, 2))
    keys = {name: split.content_keys() for name, split in splits.items()} if pairs else {}
    messages = []
    for first, second in pairs:
        one, other, its_keys, other_keys = splits[first], splits[second], keys[first], keys[second]
        if its_keys is not None and other_keys is not None:
            shared, here, there = np.intersect1d(its_keys, other_keys, return_indices=True)
            if len(shared):
                examples = [f"{one.name(here[i])} = {other.name(there[i])}" for i in np.argsort(here)[:3]]
                messages.append(
                    f"{len(shared)} identical image(s) in both {first} and {second} inflate the {second} score: "
                    f"{some_of(examples, len(shared))}."
                )
        if one.groups is not None and other.groups is not None:
            shared = np.intersect1d(one.groups, other.groups)
            if len(shared):
                messages.append(
                    f"{len(shared)} group(s) have images in both {first} and {second}, which inflates the {second} "
                    f"score: {some(shared.tolist())}."
                )
    return [Problem("warning", message) for message in messages]


def some_of(examples: list[str], count: int) -> str:
    """Returns the examples, and says how many more of the `count` there are."""
    return some(examples + [""] * (count - len(examples)), len(examples))
