"""Tells a column of labels from a column of lists of labels, and takes the lists apart."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from runner.errors import UserError, some
from runner.formats.class_names import whole_number
from runner.formats.tables.columns import NOT_A_LABEL

_BRACKETS = re.compile(r"\[.*\]")
_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*,?""")


def are_lists(cells: Collection[str], called_tags: bool, inform: Callable[[str], None]) -> bool:
    """Returns whether the distinct `cells` hold several labels each, where the user has not said.

    Names have commas and spaces in them too, as `tench, Tinca tinca` and `golden retriever` do.
    """
    if separator := _sure_separator(cells):
        return any(len(tags_in(cell, separator)) > 1 for cell in cells)
    for separator in _possible_separators(cells):
        sets = {frozenset(tags_in(cell, separator)) for cell in cells}
        surely, perhaps = _surely_combined(sets), _perhaps_combined(sets)
        if (called_tags and (surely or perhaps or separator != " ")) or (surely and separator != " "):
            return True
        if surely or perhaps:
            example = max(sorted(cells), key=lambda cell: cell.count(separator))
            choice = (
                f"The label {example!r} could be one class, or the labels {some(tags_in(example, separator))}. Set "
                "data.labels=single for a class of each combination, or data.labels=multi for several labels."
            )
            if surely:
                raise UserError(choice)
            inform(f"{choice} It is read as one class.")
            break
    return False


def separator_of(cells: Collection[str], row_for_each: bool) -> str | None:
    """Returns the character between the labels of a cell. A table with a row for each label rarely has one."""
    if separator := _sure_separator(cells):
        return separator
    for separator in _possible_separators(cells):
        if not row_for_each or _surely_combined({frozenset(tags_in(cell, separator)) for cell in cells}):
            return separator
    return None


def _possible_separators(cells: Collection[str]) -> list[str]:
    return [separator for separator in ";, " if any(separator in cell for cell in cells)]


def _sure_separator(cells: Collection[str]) -> str | None:
    if any("|" in cell for cell in cells):
        return "|"
    return "," if cells and all(_BRACKETS.fullmatch(cell) for cell in cells) else None


def tags_in(cell: str, separator: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_parts(cell, separator)))


def tags_by_cell(cells: Collection[str], separator: str | None) -> dict[str, tuple[str, ...]]:
    """Returns the labels in each distinct cell. Where the cells are vectors, the labels are the marked places."""
    parts = {cell: _parts(cell, separator) for cell in cells}
    if are_vectors(list(parts.values())) and any(len(set(own)) < len(own) for own in parts.values()):
        parts = {cell: [str(place) for place, mark in enumerate(own) if mark == "1"] for cell, own in parts.items()}
    return {cell: tuple(dict.fromkeys(own)) for cell, own in parts.items()}


def are_vectors(lists: Sequence[Sequence[object]]) -> bool:
    """Returns whether all are lists of 0 and 1 of one length, which hold a mark for each class."""
    length = len(lists[0]) if lists else 0
    return length > 1 and all(len(own) == length and all(mark in (0, 1, "0", "1") for mark in own) for own in lists)


def _parts(cell: str, separator: str | None) -> list[str]:
    if separator == "," and _BRACKETS.fullmatch(cell):  # Python and JSON print a list so, and NumPy with spaces.
        inner = cell[1:-1] if "," in cell or "'" in cell or '"' in cell else ",".join(cell[1:-1].split())
        parts = ["".join(found) for found in _ITEM.findall(inner)]
    else:
        parts = cell.split(separator) if separator else [cell]
    return [whole_number(part.strip()) for part in parts if not NOT_A_LABEL.fullmatch(part.strip())]


def _surely_combined(sets: set[frozenset[str]]) -> bool:
    """Returns whether words occur both alone and together, as labels do."""
    alone = {word for words in sets if len(words) == 1 for word in words}
    return any(len(words) > 1 and words <= alone for words in sets)


def _perhaps_combined(sets: set[frozenset[str]]) -> bool:
    """Returns whether the words recur in nested sets, or each with several others. So do `good` and `very good`."""
    uses = Counter(word for words in sets for word in words)
    nested = sum(any(words - {word} in sets for word in words) for words in sets if len(words) > 1)
    return nested >= max(2, len(sets) / 3) or len(sets) > len(uses) or (len(sets) > 2 and min(uses.values()) > 1)
