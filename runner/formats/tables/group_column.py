"""Finds the column that says which images belong together, such as those of one patient or one video.

A reader keeps each image's `group_cells`, and gives them all to `assign_groups` once it has made its splits.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from runner.data.listing import grouped
from runner.data.splits import Source
from runner.errors import Problem, UserError, some
from runner.formats.class_names import whole_number
from runner.formats.tables.columns import NOT_A_LABEL, plain
from runner.formats.tables.csv_table import Table
from runner.text import class_name

GroupCells = dict[str, str | None]  # It holds an image's cells by column, with None where its rows disagree.

# The widest groups come first: a patient has studies, and a study has lesions.
_WORDS = (
    "patient|pat|pt|pid|mrn|subject|subj|participant|donor|person|individual|animal|user|"
    "case|study|exam|specimen|slide|wsi|series|lesion|video|vid|movie|recording|session|sequence|seq|clip|scene|group"
)
_SURE = ("patient", "pid", "mrn", "participant", "video")  # These name no category, even with few values.
_ONLY_WITH_ID = ("pat", "pt", "person", "individual", "animal", "user")  # Alone, these are often classes or attributes.
_ID = "(?:instance)?(?:id|uid|uuid|no|nr|num|number|name|code|index|idx|key|ref|identifier|file|filename|path|url)"
_HEADER = re.compile(rf"(?:source|src|original|anon|anonymi[sz]ed)?(id|idof)?({_WORDS})s?({_ID})?")
_UNKNOWN = ("na", "none", "unknown", "?", "-", "-1")
_FEW_VALUES = 4


@lru_cache(maxsize=256)  # A million records have the same fields.
def group_fields(header: tuple[str, ...], setting: str | None) -> list[str]:
    """Returns the columns that could be the group's, given the `setting` of data.group_column."""
    if setting in (None, "none"):
        return []
    if setting != "auto":
        return [setting] if setting in header else [name for name in header if plain(name) == plain(setting)]
    matches = {name: _HEADER.fullmatch(plain(name)) for name in header}
    return [name for name, match in matches.items() if match and (_has_id(match) or match[2] not in _ONLY_WITH_ID)]


def group_cells(record: Mapping[str, object], setting: str | None) -> GroupCells:
    return {name: _text(record[name]) for name in group_fields(tuple(record), setting)}


def table_cells(table: Table, taken: Collection[int], setting: str | None) -> list[GroupCells]:
    """Returns each row's cells. The columns that are `taken` have other roles."""
    free = {name: index for index, name in enumerate(table.header) if index not in taken}
    if not (names := group_fields(tuple(free), setting)):
        return [{}] * len(table.rows)
    rows = zip(*(map(_text, table.column(free[name])) for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def agreed_cells(first: GroupCells, other: GroupCells) -> GroupCells:
    """Returns the cells of an image that has two rows."""
    if first == other:
        return first
    return {name: first.get(name) if first.get(name) == other.get(name) else None for name in first | other}


def assign_groups(source: Source, setting: str | None, cells: Mapping[str, Sequence[GroupCells]]) -> None:
    """Sets the groups of every split or of none, from the `cells` of each split's images."""
    if setting in (None, "none"):
        return
    every = [one for split in source.splits for one in cells[split]]
    names = sorted({name for one in every for name in one})
    if setting != "auto" and not names:
        raise UserError(f"data.group_column={setting} is not there. Name a column of the data, or set it to auto.")
    if setting == "auto":
        names.sort(key=lambda name: _WORDS.split("|").index(_parsed(name)[2]))
    for name in names:
        spellings = [other for other in names if plain(other) == plain(name)]
        values = [next((one[other] for other in spellings if other in one), "") for one in every]
        if setting != "auto":
            _refuse_gaps(source, name, values)
        else:
            values = ["" if value and value.lower() in _UNKNOWN else value for value in values]
            if not _holds_groups(name, values):
                continue
            if None in values:
                _doubt_disagreement(source, name, values)
                continue
            _announce(source, name, values)
        _doubt_spellings(source, name, values)
        # An image with no value is a group of its own.
        groups, start = np.array([value or f"(image {index})" for index, value in enumerate(values)]), 0
        for split in source.splits.values():
            split.groups, start = groups[start : start + len(split)], start + len(split)
        return


def _text(value: object) -> str:
    text = "" if value is None else whole_number(class_name(str(value)))
    return "" if NOT_A_LABEL.fullmatch(text) else text


def _parsed(name: str) -> re.Match[str]:
    match = _HEADER.fullmatch(plain(name))
    assert match
    return match


def _has_id(header: re.Match[str]) -> bool:
    return bool(header[1]) or header[3] not in (None, "name")


def _holds_groups(name: str, values: list[str | None]) -> bool:
    """Returns false for a column that is about objects, has no repeats, or is a category such as indoor or outdoor."""
    header, filled = _parsed(name), list(filter(None, values))
    distinct = set(filled)
    if 5 * values.count(None) > len(values) or not 1 < len(distinct) < len(filled):
        return False
    are_numbered = distinct != {"0", "1"} and all(re.search(r"\d", value) for value in distinct)
    return _has_id(header) or header[2] in _SURE or are_numbered or len(distinct) > _FEW_VALUES


def _announce(source: Source, name: str, values: list[str | None]) -> None:
    message = f"Images with the same {name} stay together, in {len(set(values) - {''}):,} groups."
    if gaps := values.count(""):  # A column that is named may have none, so this choice stays with `auto`.
        message += f" The {gaps:,} with no value stand alone."
    else:
        source.implied["data.group_column"] = name, "Its header says that it groups the images."
    source.problems.append(Problem("info", f"{message} data.group_column=none turns that off."))


def _doubt_disagreement(source: Source, name: str, values: list[str | None]) -> None:
    """A slip in one of an image's rows must not cost the whole set its groups, unsaid."""
    images = [image for image, value in zip(_images(source), values, strict=True) if value is None]
    message = (
        f"The rows of {some(images, 3)} disagree on the image's {name}, so that column cannot keep images together. "
        "Mend them, or set data.group_column=none if it holds no groups."
    )
    source.problems.append(Problem("warning", message))


def _doubt_spellings(source: Source, name: str, values: list[str | None]) -> None:
    """P-07 and p-7 would be two patients, who could lie on both sides of a split."""
    spellings = grouped(filter(None, dict.fromkeys(values)), _however_typed).values()
    if twins := [f"{own[0]!r} and {own[1]!r}" for own in spellings if len(own) > 1]:
        message = f"These values of {name} differ only in case, spacing or leading zeros: {some(twins, 3)}."
        source.problems.append(Problem("warning", f"{message} If they are one group, spell it one way."))


def _however_typed(value: str) -> str:
    return re.sub(r"(?<![\d.])0+(?=\d)", "", " ".join(unicodedata.normalize("NFKC", value).casefold().split()))


def _images(source: Source) -> Iterator[str]:
    return (split.name(index) for split in source.splits.values() for index in range(len(split)))


def _refuse_gaps(source: Source, name: str, values: list[str | None]) -> None:
    for image, value in zip(_images(source), values, strict=True):
        if not value:
            fault = "rows that disagree on its" if value is None else "no"
            raise UserError(f"{image} has {fault} {name}, which data.group_column names.")
