"""Tells a column of labels from a column of lists of labels, and takes the lists apart."""

import re
from collections import Counter
from collections.abc import Collection

from runner.data.readers.sheet import NOT_A_LABEL, whole_number
from runner.errors import UserError, some

_BRACKETS = re.compile(r"\[.*\]")
_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+))\s*,?""")


def separator_of(cells: Collection[str], must_split: bool) -> str | None:
    """What parts the labels within the distinct `cells`, or None if each is one label. Refuses if it could be either.

    Names have commas and spaces in them too, as `tench, Tinca tinca` and `golden retriever` do.
    """
    if any("|" in cell for cell in cells):
        return "|"
    if all(_BRACKETS.fullmatch(cell) for cell in cells) and cells:
        return ","
    for separator in ";, ":
        if not any(separator in cell for cell in cells):
            continue
        combined = _are_combined([frozenset(tags_in(cell, separator)) for cell in cells])
        if must_split or (combined and separator != " "):
            return separator
        if combined:
            example = max(sorted(cells), key=lambda cell: cell.count(" "))
            raise UserError(
                f"The label {example!r} could be one class, or the labels {some(example.split())}. Set "
                "data.labels=single for a class of each combination, or data.labels=multi for several labels."
            )
    return None


def tags_in(cell: str, separator: str | None) -> list[str]:
    if separator == "," and _BRACKETS.fullmatch(cell):  # as Python or JSON prints a list, or NumPy with spaces
        inner = cell[1:-1] if "," in cell or "'" in cell or '"' in cell else ",".join(cell[1:-1].split())
        parts = ["".join(found) for found in _ITEM.findall(inner)]
    else:
        parts = cell.split(separator) if separator else [cell]
    return list(dict.fromkeys(whole_number(part.strip()) for part in parts if not NOT_A_LABEL.fullmatch(part.strip())))


def _are_combined(sets: list[frozenset[str]]) -> bool:
    """Whether the words recur as labels do: alone and together, in nested sets, or each with several others."""
    distinct, uses = set(sets), Counter(word for words in set(sets) for word in words)
    alone = {word for words in distinct if len(words) == 1 for word in words}
    nested = sum(any(words - {word} in distinct for word in words) for words in distinct if len(words) > 1)
    return (
        any(len(words) > 1 and words <= alone for words in distinct)
        or nested >= max(2, len(distinct) / 3)
        or len(distinct) > len(uses)
        or (len(distinct) > 2 and min(uses.values()) > 1)
    )
