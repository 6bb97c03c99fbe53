"""Renames, merges and drops a split's classes: as `data.classes` asks, or to leave those that a model knows."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence

from runner.config.class_map import ClassMap
from runner.data.listing import composed, folded, grouped
from runner.data.splits import Members, Split
from runner.errors import UserError, nearest, some

# Some weights for COCO, such as RT-DETR's and D-FINE's, have Pascal VOC's names for these classes.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def new_name(name: str, names: ClassMap) -> str | None:
    return names.get(composed(name), name)


def members_after(classes: Sequence[str], names: ClassMap) -> Members:
    """Returns the classes that the mapping leaves. One that keeps its name keeps its place, and leads its members."""
    members: Members = {}
    for index, name in enumerate(classes):
        if (new := new_name(name, names)) is not None:
            own = members.setdefault(new, [])
            own.insert(0 if new == name else len(own), index)
    return dict(sorted(members.items(), key=lambda item: item[1][0]))


def renamed(split: Split, names: ClassMap) -> Split:
    if all(new_name(name, names) == name for name in split.classes):
        return split
    return split.relabelled(members_after(split.classes, names))


def account_of(classes: Sequence[str], names: ClassMap) -> str:
    """Returns what the mapping does to these classes, as in "merges a, b into c; drops d", or an empty string."""
    parts = []
    for new, indices in members_after(classes, names).items():
        if others := [classes[index] for index in indices if classes[index] != new]:
            parts.append(f"merges {some(others)} into {new}" if len(indices) > 1 else f"renames {others[0]} to {new}")
    dropped = [name for name in classes if new_name(name, names) is None]
    return "; ".join(filter(None, [some(parts, 6), f"drops {some(dropped)}" if dropped else ""]))


def require_classes(names: Iterable[str], known: Sequence[str], key: str = "data.classes") -> None:
    """Refuses a name in `data.classes` that is not `known`, because a typing error would leave the class as it was."""
    spellings = set(map(composed, known))
    if unknown := [name for name in names if name not in spellings]:
        raise UserError(
            f"{key} names {unknown[0]!r}, which is no class.{nearest(unknown[0], known)} It takes the old name "
            f"first, and the classes are {some(list(dict.fromkeys(known)), 10)}."
        )


def for_trained_classes(names: ClassMap, trained_with: ClassMap) -> ClassMap:
    """Returns the part of a mapping that also applies to the classes of a model, which was trained with another one.

    If a new name is also an old one, as in {0: 1, 1: 0}, the mapping only brings the data into line with the model.
    """
    further = {old: new for old, new in names.items() if trained_with.get(old, old) != new}
    return further if further.keys().isdisjoint(further.values()) else {}


def followed_by(first: ClassMap, second: ClassMap) -> ClassMap:
    """Returns the mapping that does both."""
    return {old: None if new is None else second.get(new, new) for old, new in first.items()} | dict(second)


def with_only(split: Split, classes: Sequence[str]) -> Split:
    """Returns the split with exactly these classes, in this order, and without the labels of any other."""
    places = {name: [index] for index, name in enumerate(split.classes)}
    return split.relabelled({name: places.get(name, []) for name in classes})


def known_part(split: Split, classes: Sequence[str]) -> tuple[Split, dict[str, int]]:
    """Returns the split without the classes that a model lacks, and the number of labels of each of those."""
    known = set(classes)
    if known.issuperset(split.classes) or known.isdisjoint(split.classes):  # `with_classes` refuses the latter.
        return split, {}
    counts = zip(split.classes, split.class_counts().tolist(), strict=True)
    return with_only(split, classes), {name: count for name, count in counts if count and name not in known}


def other_spellings(names: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Returns the `known` class for each name that only spells it another way. Every command matches classes by this.

    A spelling counts only if it leaves no choice on either side, since a and A may be two classes.
    """
    ours, theirs = dict.fromkeys(map(composed, names)), {composed(name): name for name in known}
    unmatched = grouped((name for name in ours if name not in theirs), _spelling)
    free = grouped((name for name in theirs if name not in ours), _spelling)
    return {own[0]: theirs[free[key][0]] for key, own in unmatched.items() if len(own) == len(free.get(key, ())) == 1}


def _spelling(name: str) -> str:
    """Returns one spelling for names such as Potted Plant, potted_plant and pottedplant."""
    plain = re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)", "", folded(name))
    return _SYNONYMS.get(plain, plain)


def account_of_spellings(spellings: ClassMap) -> str:
    return f"Another spelling is the same class: {some([f'{one} is {other}' for one, other in spellings.items()])}."


def respelled(new: Iterable[str], gone: Collection[str]) -> tuple[str, str] | None:
    """Returns a new name and a name that has gone, if they are so alike that they are probably one class."""
    spellings = {folded(name): name for name in gone}
    for name in new:
        for close in difflib.get_close_matches(folded(name), spellings, cutoff=0.8):
            if re.findall(r"\d+", close) == re.findall(r"\d+", name):  # class3 is no misspelling of class1.
                return name, spellings[close]
    return None
