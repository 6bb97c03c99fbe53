"""Tells whether what a set calls its labels are the names of classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from runner.config.class_map import ClassMap
from runner.data.listing import is_image_name
from runner.data.renaming import new_name
from runner.errors import UserError, some
from runner.formats.builder import SourceBuilder

_WHOLE = re.compile(r"(-?\d+)[.,]0{1,2}|-?\d([.,]\d+)?[eE]\+\d\d")
_NUMBER = re.compile(r"[-+]?(\d*[.,]\d+|\d+)([eE][-+]?\d+)?")
_FEW_CLASSES = 20
_renames: ContextVar[ClassMap] = ContextVar("renames")


def whole_number(cell: str) -> str:
    """Undoes what spreadsheets, pandas and NumPy make of the label 3, which is 3.0, 3,00 or 3.00E+00."""
    if not (match := _WHOLE.fullmatch(cell)):
        return cell
    if match.group(1):
        return match.group(1)
    value = float(cell.replace(",", "."))
    return str(int(value)) if value.is_integer() else cell


def class_at(index: int, classes: Sequence[str], place: object) -> str:
    """Returns the name of the class that a label gives by its number."""
    if not 0 <= index < len(classes):
        raise UserError(f"{place} has the class {index}, but the names go from 0 to {len(classes) - 1}.")
    return classes[index]


def are_fractions(labels: Collection[str]) -> bool:
    """Returns whether all are numbers, and not all whole ones."""
    return all(map(_NUMBER.fullmatch, labels)) and not all(label.lstrip("+-").isdecimal() for label in labels)


def refuse_what_is_no_class(labels: Collection[str], images: int, origin: object) -> None:
    """Refuses the distinct `labels` of that many images if they are masks, measurements, ids or captions."""
    if not labels:
        return
    shown = some(sorted(labels), 4)
    if all(map(is_image_name, labels)):
        raise UserError(
            f"The labels of {origin} are images ({shown}), so it seems to be a set for semantic segmentation. The "
            "runner trains on classes or on objects, not on masks as pictures."
        )
    values = _without_unit(labels)
    are_numbers = all(map(_NUMBER.fullmatch, values))
    if are_fractions(values):
        seems = "measurements"
    elif len(labels) > max(_FEW_CLASSES, images * (0.5 if are_numbers else 0.9)):
        seems = "measurements or ids" if are_numbers else "ids or captions"
    else:
        return
    raise UserError(
        f"The labels of {origin} seem to be {seems}, not classes: {images:,} images have {len(labels):,} different "
        f"ones ({shown}). The runner does no regression. Sort the values into named classes, or choose another "
        "column with data.label_column. If each value really is a class, set data.labels=single."
    )


def _without_unit(labels: Collection[str]) -> Collection[str]:
    """Returns the numbers of labels such as 1.5 kg and 2 kg, if all have the same unit."""
    matches = [match for label in labels if (match := _NUMBER.match(label))]
    has_one_unit = len(matches) == len(labels) and len({match.string[match.end() :] for match in matches}) == 1
    return [match.group() for match in matches] if has_one_unit else labels


@contextmanager
def about_to_rename(names: ClassMap) -> Iterator[None]:
    """Within the block, near twins are looked for among the names that `data.classes` will leave."""
    token = _renames.set(names)
    try:
        yield
    finally:
        _renames.reset(token)


def refuse_near_twins(labels: Iterable[tuple[str, str]]) -> None:
    """Refuses labels that people typed one by one, each with its place, if two seem to be the same word."""
    for label, place, twin, twin_place in _near_twins(labels):
        raise UserError(
            f"{place}: the label {label!r} differs only in case, spacing, punctuation or letter width from {twin!r} "
            f"({twin_place}). Spell it one way, or give different classes different names. data.classes can do both."
        )


def doubt_near_twins(builder: SourceBuilder, classes: Iterable[str]) -> None:
    """Doubts such pairs among classes in use that may each have been made on purpose, as a folder or in a list."""
    if pairs := [f"{twin!r} and {label!r}" for label, _, twin, _ in _near_twins((name, "") for name in classes)]:
        builder.doubt(
            f"These classes have nearly the same name: {some(pairs)}. If they are one class, merge them with "
            "data.classes."
        )


def _near_twins(labels: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str, str, str]]:
    first: dict[str, tuple[str, str]] = {}
    for written, place in labels:
        if (label := new_name(written, _renames.get({}))) is None:
            continue
        # Single characters that look alike are how sets of letters and symbols are labelled.
        twin, twin_place = first.setdefault(_skeleton(label) or label, (label, place))
        if twin != label and max(len(label), len(twin)) > 1:
            yield label, place, twin, twin_place


def _skeleton(label: str) -> str:
    """Returns the label without what typing changes. It keeps signs that tell classes apart, as in A+, A- and C#."""
    letters = "".join(c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf")
    return " ".join(letters.casefold().replace("_", " ").split()).rstrip(" .,;:!?\u3002").strip(" \"'")
