"""Finds the splits of a data set, for every reader."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import TypeVar

from runner.data.listing import Listing, folder_of, grouped, stem_of
from runner.errors import UserError, some
from runner.formats.builder import SourceBuilder
from runner.storage.authorship import Authorship

T = TypeVar("T")

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_HUB_NAMES = {"dev": "val", "eval": "test", "evaluation": "test", "holdout": "test"}
_SPLIT_WORD = re.compile("|".join(sorted(SPLIT_NAMES, key=len, reverse=True)), re.IGNORECASE)
_NEAR = 2  # A label file that lies deeper than this many folders yields to one above, as a backup would.


def split_named_in(name: str) -> str | None:
    """Returns the one split that a word of the name stands for, as in train2017, seg_test or valLabels."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    named = {SPLIT_NAMES[stem] for word in words if (stem := word.removesuffix("set")) in SPLIT_NAMES}
    return named.pop() if len(named) == 1 else None


def is_split_file(name: str) -> bool:
    """Returns true for train.csv, but false for train_extra.csv."""
    return stem_of(name).lower() in SPLIT_NAMES


def split_on_the_hub(name: str) -> str | None:
    """Returns the split that the name stands for, also by the further words that shards on the Hugging Face Hub use."""
    words = re.findall(r"[a-z]+", name.lower())
    return split_named_in(name) or next(filter(None, map(_HUB_NAMES.get, words)), None)


def split_of(name: str) -> str | None:
    """Returns the split that the nearest of a file's folders names."""
    return _split_of_folder(folder_of(name))


@lru_cache(maxsize=4096)
def _split_of_folder(folder: str) -> str | None:
    return next(filter(None, map(split_named_in, reversed(folder.split("/")))), None)


def find_splits(names: Sequence[str]) -> dict[str, list[str]]:
    """Sorts files that each describe many images by the split that they are named for, with "" for none.

    Either a file's own name or its folder's may say it, so whichever tells the files apart is taken:
    train/test_tubes.csv beside valid/test_tubes.csv, but train_data/val.json beside train_data/train.json.
    """
    by_name = grouped(names, lambda name: split_named_in(stem_of(name)) or split_of(name) or "")
    by_folder = grouped(names, lambda name: split_of(name) or split_named_in(stem_of(name)) or "")
    return max(by_name, by_folder, key=len)


def with_siblings(chosen: Sequence[str], candidates: Iterable[str]) -> list[str]:
    """Adds the candidates whose paths differ from a chosen file's only in the split.

    valid/_classes.csv belongs to train/_classes.csv even if it is empty or damaged, and must be refused then.
    """
    known, patterns = set(chosen), {_SPLIT_WORD.sub("*", name) for name in chosen}
    return [name for name in candidates if name in known or _SPLIT_WORD.sub("*", name) in patterns]


def without_predictions(root: Path, names: Iterable[str]) -> list[str]:
    """Leaves out the tables that `predict` has written into the data, and that nobody has edited since."""
    written = Authorship("predict")
    return [name for name in names if not written.is_ours(root / name)]


def one_file_a_split(
    builder: SourceBuilder, by_split: Mapping[str, list[str]], what: str, remedy: str, others: Iterable[str] = ()
) -> dict[str, str]:
    """Returns each split's one label file. A file with no split stays under "" unless training has a file.

    `what` names the kind of file, and `remedy` says how to choose among several for the `{split}`. One line names the
    files that are left out, and with them any `others`.
    """
    root, chosen = builder.root, {}
    for split, names in by_split.items():
        if not split and "train" in by_split:
            continue
        near = [name for name in names if name.count("/") <= _NEAR] or names
        if len(near) > 1:
            near = without_predictions(root, near) or near
        if len(near) > 1:
            listed = "".join(f"\n  {root / name}" for name in near[:20])
            raise UserError(
                f"{root} has several {what} that could be the {split or 'train'} split:{listed}\n"
                + remedy.format(split=split or "train")
            )
        chosen[split] = near[0]
    every = dict.fromkeys(chain(others, *by_split.values()))
    if unused := [name for name in every if name not in chosen.values()]:
        builder.inform(f"These {what} of {root} are left out: {some(unused)}.")
    return {split: chosen[split] for split in ("", *SPLITS) if split in chosen}


def settled_splits(
    builder: SourceBuilder, by_split: Mapping[str, list[T]], name: Callable[[T], str] = str
) -> dict[str, list[T]]:
    """Returns the splits in order. What named no split stands under "", and is for training unless something else is.

    A lone split is the whole set, whatever it is called. `name` gives a member's name for the message.
    """
    kept, unnamed = {split: by_split[split] for split in SPLITS if by_split.get(split)}, by_split.get("", [])
    if "train" in kept:
        builder.note(f"file(s) of {builder.root} are in no split, and are left out", *map(name, unnamed))
    elif unnamed:
        kept = {"train": unnamed} | kept
    return {"train": next(iter(kept.values()))} if len(kept) == 1 else kept


def split_folders(builder: SourceBuilder, root: Path, inside: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Returns each split's folder among those that could also be classes, or nothing if they are classes.

    `inside` gives the subfolders of each.
    """
    named = _named_as_splits(inside)
    others = [name for name in inside if name not in named]
    # "train" is also a vehicle: among other folders, a lone one is a split only if it holds class folders.
    with_classes = [name for name in named if inside[name]]
    if not with_classes and (not named or (others and len(set(named.values())) < 2)):
        return {}
    if others and len(named) == 1:
        raise UserError(
            f"In {root}, {with_classes[0]}/ could be a split or a class beside {some(others)}. Point data.root at the "
            "folder that holds the class folders, or move the other folders away."
        )
    if others:
        builder.inform(f"These folders of {root} are not train, val or test, and are left out: {some(others)}.")
    found: dict[str, str] = {}
    for name, split in named.items():
        if found.setdefault(split, name) != name:
            raise UserError(f"{root} has both {found[split]}/ and {name}/. Keep one {split} folder.")
    return {split: found[split] for split in SPLITS if split in found}


def _named_as_splits(inside: Mapping[str, Collection[str]]) -> dict[str, str]:
    """Takes training_set/ and seg_test/ for splits, but not steam_train/ and test_tube/ among other classes."""
    exact = {name: SPLIT_NAMES[word] for name in inside if (word := name.strip().lower()) in SPLIT_NAMES}
    worded = {name: split for name in inside if (split := split_named_in(name))}
    worded = {name: split for name, split in worded.items() if name in exact or split not in exact.values()}
    if len(set(worded.values())) < 2:
        return exact
    if len(worded) == len(inside) and any(inside.values()):
        return worded
    return {
        name: split
        for name, split in worded.items()
        if name in exact or any(set(inside[name]) & set(inside[other]) for other in worded if other != name)
    }


def refuse_unread_training_images(listing: Listing, read: Iterable[str]) -> None:
    """Refuses a set if the images that were `read` are all for scoring, while its training images lie unread."""
    if not all(split_of(name) in ("val", "test") for name in read):
        return
    if unread := [name for name in listing.images if split_of(name) == "train"]:
        raise UserError(
            f"{listing.root} has {len(unread):,} training image(s), such as {unread[0]}, but labels only for another "
            "split. Add the training labels. To take that split as the whole set, give its folder or its label file "
            "as data.root."
        )
