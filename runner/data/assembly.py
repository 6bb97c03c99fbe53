"""Turns what a reader found into the splits that a run uses."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from runner.config.class_map import ClassMap, class_map
from runner.data.checks import damaged_images
from runner.data.depth import clipping, mixed_depths, set_levels
from runner.data.groups import copy_keys, sizes_of, with_groups
from runner.data.leaks import have_the_same_images, leaked_keys, shared_groups, shared_images, without_leaks
from runner.data.likeness import CopySearch
from runner.data.renaming import (
    account_of,
    account_of_spellings,
    known_part,
    members_after,
    new_name,
    other_spellings,
    renamed,
)
from runner.data.splits import Implied, Source, Split, digest, numbered
from runner.data.subsets import fixed_subset, hold_out, with_fold_held_out, with_groups_held_out
from runner.errors import Problem, UserError, refusal_of_doubt
from runner.storage.records import DataDescription, LeftOut

log = logging.getLogger(__name__)

_SHOWN_ERRORS = 10


@dataclass(frozen=True)
class Splitting:
    """The data keys that say which of the images and classes each split uses."""

    val_fraction: float
    eval_subset: float | None
    skip_unreadable: bool = False
    split_by: str | None = None
    folds: int | None = None
    fold: int | None = None
    pixel_min: float | None = None
    pixel_max: float | str | None = None
    group_copies: bool = False
    near_copies: bool = False
    drop_leaks: bool = False
    allow_doubts: bool = True
    classes: str | None = None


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
    search: CopySearch | None = None  # This is None if near copies are not looked for.
    drops_leaks: bool = False
    left_out: dict[str, LeftOut] = field(default_factory=dict)  # the images that the weights had been trained on
    read_classes: list[str] = field(default_factory=list)  # the names in the files, before data.classes
    unknown_classes: dict[str, int] = field(default_factory=dict)  # the labels left out of a model's score, by class

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {name: split.fingerprint() for name, split in self.splits.items()}

    @cached_property
    def content_keys(self) -> dict[str, np.ndarray]:
        return {name: keys for name, split in self.splits.items() if (keys := split.content_keys()) is not None}

    def content_digests(self) -> dict[str, str]:
        return {name: found for name, split in self.splits.items() if (found := split.content_digest())}

    def absent_classes(self, name: str) -> list[str]:
        """Returns the classes of which that split has no label."""
        return [one for one, count in zip(self.classes, self.splits[name].class_counts(), strict=True) if not count]

    def description(self) -> DataDescription:
        absent = None
        if self.folds:
            absent = int(((self.splits["train"].class_counts() > 0) & (self.splits["val"].class_counts() == 0)).sum())
        # Two jackknives can be paired only if they leave out the same images together.
        groupings = {
            name: digest(np.unique(split.groups, return_inverse=True)[1].astype(np.int64))
            for name, split in self.splits.items()
            if self.search and name != "train" and split.groups is not None
        }
        return DataDescription(
            fingerprint=self.fingerprints,
            unsplit=self.unsplit,
            images={name: len(split) for name, split in self.splits.items()},
            classes=len(self.classes),
            skipped_images=self.skipped,
            folds=self.folds,
            pool=self.pool,
            classes_not_in_fold=absent,
            groupings=groupings,
            left_out=self.left_out,
        )

    def as_fingerprinted(self, recorded: DataDescription | None) -> "Data":
        """Returns the data with numbers for its classes' names, if that is how the `recorded` description knew it."""
        if not recorded or recorded.as_read == self.fingerprints:
            return self
        classes = numbered(recorded.classes)
        try:
            splits = {name: split.with_classes(classes, name) for name, split in self.splits.items()}
        except UserError:
            return self
        renamed = replace(self, classes=classes, splits=splits)
        return renamed if renamed.fingerprints == recorded.as_read else self

    def log_problems(self) -> None:
        for problem in self.problems:
            problem.log(log)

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
    cache: Path | None = None,
) -> Data:
    """Holds out validation data if there is none, matches classes by name and runs the checks.

    To score a trained model, give its `classes` and the `only` split that is wanted. Other classes are then left out.
    What the search for near copies finds is kept in the `cache` folder.
    """
    source = with_distinct_splits(source, options)
    splits, problems = dict(source.splits), list(source.problems)
    if classes is None and "train" not in splits:
        raise UserError(
            f"The data has no training split, only {' and '.join(splits) or 'unlabelled images'}. Check data.root."
        )
    implied = source.implied | set_levels(source, options.pixel_min, options.pixel_max, problems)
    problems = _settled(problems, options)
    search = CopySearch(cache) if options.near_copies else None
    pool, renames = None, class_map(options.classes)
    if "train" in splits and only != "test":
        if options.folds:
            pool = splits["train"]
            if "val" in splits:
                pool = _pooled(pool, splits.pop("val"), renames)
            splits["train"] = pool
        splits |= _training_and_validation(splits, options, search, problems, trains=only != "val")
    has_own_validation = "val" in source.splits and not options.folds
    if only is not None and only not in splits:
        raise UserError(f"The data has no {only} split, only {' and '.join(splits)}.")
    names = [name for name in ("train", "val", "test") if name in splits and only in (None, name)]
    # The classes change after the images are divided, so that no image changes sides with them.
    read_classes = list(dict.fromkeys(label for split in source.splits.values() for label in split.classes))
    splits = {name: renamed(splits[name], renames) for name in names}
    if account := account_of(read_classes, renames):
        problems.append(Problem("info", f"data.classes {account}."))
    unknown: dict[str, int] = {}
    if classes and only:
        if spellings := other_spellings(members_after(read_classes, renames), classes):
            problems.append(Problem("info", account_of_spellings(spellings)))
        splits[only], unknown = known_part(renamed(splits[only], spellings), classes)
    if not (classes := classes or splits[names[0]].classes) and renames:
        raise UserError("data.classes drops every class.")
    matched = {name: splits[name].with_classes(classes, name) for name in names}
    splits = {name: _readable(split, name, options, thorough, problems) for name, split in matched.items()}
    skipped = sum(map(len, matched.values())) - sum(map(len, splits.values()))

    if empty := [name for name in names if not len(splits[name])]:
        problems += [Problem("error", f"The {name} split has no samples.") for name in empty]
    else:
        problems += splits[names[0]].label_problems(splits, has_own_validation)
    for name, split in splits.items():
        if split.store:
            problems += _settled(mixed_depths(split.store, f"the {name} images"), options)
        if split.store and name != "train":
            problems += _settled(clipping(split.store, f"the {name} images"), options)
    if len(splits) > 1:
        problems += shared_images(splits)
    if search:
        # A split that was given gets its groups from its own images alone, so they are the same in every run on it.
        for name, split in splits.items():
            if name == "test" or (has_own_validation and (name == "val" or thorough)):
                splits[name] = with_groups(split, name, search, options.group_copies, problems)
            elif split.store and split.groups is not None and sizes_of(split.groups).max(initial=1) == 1:
                split.groups = None  # The groups all fell on the other side.
    if options.eval_subset and "val" in splits:
        splits["val"] = fixed_subset(splits["val"], options.eval_subset)
    unsplit = source.splits["train"].fingerprint() if only is None and list(source.splits) == ["train"] else None
    pooled = renamed(pool, renames).fingerprint() if pool else None
    data = Data(classes, splits, problems, skipped, unsplit, options.folds, pooled, implied, search, options.drop_leaks)
    return replace(data, read_classes=read_classes, unknown_classes=unknown)


def _pooled(train: Split, val: Split, renames: ClassMap) -> Split:
    """Joins the splits. A class of validation alone is refused, unless `renames` drops it or gives it a known name."""
    known = {None, *(new_name(name, renames) for name in train.classes)}
    if more := [name for name in val.classes if name not in train.classes and new_name(name, renames) in known]:
        train = train.with_classes([*train.classes, *more], "train")
    return train.joined(val.with_classes(train.classes, "val"))


def with_distinct_splits(source: Source, options: Splitting) -> Source:
    """Returns the source without a scored split that only repeats training. Folds keep each image with its copy."""
    if not options.drop_leaks or "train" not in source.splits:
        return source
    splits, problems = dict(source.splits), list(source.problems)
    scored = ["test"] if options.folds else ["val", "test"]
    for name in scored:
        if name in splits and have_the_same_images(splits["train"], splits[name]):
            del splits[name]
            problems.append(Problem("info", f"The {name} split is the same as train, so it is not used."))
    return replace(source, splits=splits, problems=problems)


def _settled(problems: list[Problem], options: Splitting) -> list[Problem]:
    """Turns warnings of a reading that is probably wrong into errors, unless the user has allowed them."""
    return [
        Problem("error", refusal_of_doubt(one.message)) if one.level == "warning" and not options.allow_doubts else one
        for one in problems
    ]


def _readable(split: Split, name: str, options: Splitting, thorough: bool, problems: list[Problem]) -> Split:
    """Reports the split's damaged images. With `skip_unreadable`, it returns the split without them."""
    if not split.store:
        return split
    # Skipping decodes everything first, so that the data's length never changes in mid-run.
    damaged = damaged_images(split.store, thorough or options.skip_unreadable, split.stated_size)
    if damaged and options.skip_unreadable:
        problems.append(Problem("info", f"{len(damaged)} unreadable image(s) of {name} are skipped."))
        problems += [Problem("info", reason) for reason in damaged.values()]
        return split.take(np.setdiff1d(np.arange(len(split)), list(damaged)))
    problems += [Problem("error", f"{why} Mend it, or set data.skip_unreadable=true.") for why in damaged.values()]
    return split


def _training_and_validation(
    splits: dict[str, Split], options: Splitting, search: CopySearch | None, problems: list[Problem], trains: bool
) -> dict[str, Split]:
    """Holds out validation if there is none. Leaks leave training afterwards, so that they cannot move validation."""
    whole, scored = splits["train"], {name: split for name, split in splits.items() if name != "train"}
    found = dict(splits)
    if "val" not in splits:
        found["train"], found["val"] = _divided(whole, options, search, problems)
    if trains and options.drop_leaks:
        noticed: list[Problem] = []
        found["train"] = without_leaks(found, leaked_keys(whole, list(scored.values()), search, noticed), noticed)
        problems += _settled(noticed, options)
    elif trains:
        problems += shared_groups(whole, scored)
    return found


def _divided(
    whole: Split, options: Splitting, search: CopySearch | None, problems: list[Problem]
) -> tuple[Split, Split]:
    has_column, keys = whole.groups is not None, None
    if search and whole.store:
        whole = with_groups(whole, "training", search, options.group_copies, problems, to_divide=True)
    if options.folds or has_column or (options.split_by != "path" and whole.store is not None):
        keys = copy_keys(whole, options.group_copies and not search, problems)

    if options.folds:
        train, val = with_fold_held_out(whole, options.folds, options.fold or 0, keys)
        message = (
            f"Fold {options.fold or 0} of {options.folds} validates, with {len(val):,} of the {len(whole):,} images."
        )
    else:
        train, val = _with_validation(whole, options, keys, has_column)
        message = f"The data has no validation split, so {len(val)} training images are held out as one."
    if search and has_column and not (train.class_counts() * val.class_counts()).any():
        raise UserError(
            "No class has images in two groups that could be split, so nothing that is scored could be learned. If the "
            "column does not hold groups such as patients, set data.group_column=none."
        )
    problems.append(Problem("info", message))
    return train, val


def _with_validation(
    whole: Split, options: Splitting, keys: np.ndarray | None, has_column: bool
) -> tuple[Split, Split]:
    if whole.groups is None:
        return hold_out(whole, options.val_fraction, keys)
    if options.near_copies and (parts := with_groups_held_out(whole, options.val_fraction, by_name=keys is None)):
        return parts
    if not has_column:
        return hold_out(whole, options.val_fraction, whole.groups)
    folds = max(2, min(round(1 / options.val_fraction), len(np.unique(whole.groups))))
    return with_fold_held_out(whole, folds, 0, keys)
