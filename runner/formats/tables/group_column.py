"""Finds the column that says which images belong together, such as those of one patient or one video.

A reader keeps each image's `group_cells`, and gives them all to `assign_groups` once it has made its splits.
"""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice

import numpy as np

from runner.data.listing import grouped
from runner.data.splits import Source
from runner.data.stores import content_key
from runner.errors import Problem, UserError, some
from runner.formats.class_names import whole_number
from runner.formats.tables.columns import NOT_A_LABEL, plain
from runner.formats.tables.csv_table import Table
from runner.text import class_name

GroupCells = dict[str, str | None]  # It holds an image's cells by column, with None where its rows disagree.
_Values = list[str | None]  # It holds one column's cell of each image.

# The widest groups come first: a patient has studies, and a study has lesions.
_WORDS = (
    "patient|pat|pt|pid|mrn|subject|subj|participant|donor|person|individual|animal|user|"
    "case|study|exam|specimen|slide|wsi|series|lesion|video|vid|movie|recording|session|sequence|seq|clip|scene|group"
)
_SURE = ("patient", "pid", "mrn", "participant", "video")  # These name no category, even with few values.
_ONLY_WITH_ID = ("pat", "pt", "person", "individual", "animal", "user")  # Alone, these are often classes or attributes.
_ID = "(?:instance)?(?:id|uid|uuid|no|nr|num|number|name|code|index|idx|key|ref|identifier|file|filename|path|url)"
_HEADER = re.compile(rf"(?:source|src|original|anon|anonymi[sz]ed)?(id|idof)?({_WORDS})s?({_ID})?")
# Such a header is less sure, so the user is asked about it.
_LIKELY = re.compile(r".*(pa[tcz]iente?n?|proband|subject|participant|accession)s?(id.*|nbr|nr|no|num|number|code)")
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
    usual = [name for name, match in matches.items() if match and (_has_id(match) or match[2] not in _ONLY_WITH_ID)]
    return [name for name in header if name in usual or _LIKELY.fullmatch(plain(name))]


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
    if setting != "auto" and not any(every):
        raise UserError(f"data.group_column={setting} is not there. Name a column of the data, or set it to auto.")
    for name, values in _columns(every, is_named=setting != "auto"):
        if setting != "auto":
            _refuse_gaps(source, name, values)
        elif _is_taken(source, name, values):
            _announce(source, name, values)
        else:
            continue
        _doubt_spellings(source, name, values)
        start = 0
        for split in source.splits.values():
            own = values[start : start + len(split)]
            # An image with no value is a group of its own.
            split.groups = np.array([value or f"(image {index})" for index, value in enumerate(own, start)])
            if split.store:
                keys = {value: content_key(ascii((plain(name), value)).encode()) for value in set(own) if value}
                split.store.group_keys = np.array([keys.get(value or "", 0) for value in own], np.uint64)
            start += len(split)
        return


def likely_column(rows: Sequence[GroupCells]) -> str | None:
    """Returns the first of these rows' columns that seems to hold groups."""
    return next((name for name, values in _columns(rows) if _are_ids(name, values) and _repeat(values)), None)


def _columns(rows: Sequence[GroupCells], is_named: bool = False) -> Iterator[tuple[str, _Values]]:
    """Yields each column with its values under all its spellings, the widest groups first."""
    names = sorted({name for row in rows for name in row})
    for name in sorted(names, key=_rank):
        spellings = [other for other in names if plain(other) == plain(name)]
        values = [next((row[other] for other in spellings if other in row), "") for row in rows]
        yield name, [("" if not is_named and value and value.lower() in _UNKNOWN else value) for value in values]


def _text(value: object) -> str:
    text = "" if value is None else whole_number(class_name(str(value)))
    return "" if NOT_A_LABEL.fullmatch(text) else text


def _rank(name: str) -> int:
    words, match = _WORDS.split("|"), _HEADER.fullmatch(plain(name))
    return words.index(match[2]) if match else len(words)


def _has_id(header: re.Match[str]) -> bool:
    return bool(header[1]) or header[3] not in (None, "name")


def _are_ids(name: str, values: _Values) -> bool:
    """Returns false for a column that is about objects, or is a category such as indoor or outdoor."""
    header, distinct = _HEADER.fullmatch(plain(name)), set(filter(None, values))
    if 5 * values.count(None) > len(values) or len(distinct) < 2:
        return False
    are_numbered = distinct != {"0", "1"} and all(re.search(r"\d", value) for value in distinct)
    return not header or _has_id(header) or header[2] in _SURE or are_numbered or len(distinct) > _FEW_VALUES


def _repeat(values: _Values) -> bool:
    filled = list(filter(None, values))
    return len(set(filled)) < len(filled)


def _is_taken(source: Source, name: str, values: _Values) -> bool:
    """Returns whether a column that nobody named holds the groups. If it may hold them in part, that is doubted."""
    if not _are_ids(name, values):
        return False
    _doubt_blanks(source, name, values)
    if not _repeat(values):
        return False
    if not _HEADER.fullmatch(plain(name)):
        _doubt(source, f"{name} seems to say which images belong together. If so, set data.group_column='{name}'.")
        return False
    if images := [image for image, value in zip(_images(source), values, strict=True) if value is None]:
        _doubt(source, f"The rows of {some(images, 3)} disagree on the image's {name}. Mend them.")
        return False
    return True


def _doubt(source: Source, message: str) -> None:
    source.problems.append(Problem("warning", f"{message} If the column holds no groups, set data.group_column=none."))


def _doubt_blanks(source: Source, name: str, values: _Values) -> None:
    """A spreadsheet's merged cells leave most rows blank, and so does another header in one split's table."""
    remaining = iter(values)
    for split_name, split in source.splits.items():
        if 2 * (blanks := list(islice(remaining, len(split))).count("")) > len(split):
            found = f"{blanks:,} of the {len(split):,} {split_name} images have no {name}"
            _doubt(
                source, f"{found}, so they cannot stay with their groups. Give each row its value, under that header."
            )


def _announce(source: Source, name: str, values: _Values) -> None:
    message = f"Images with the same {name} stay together, in {len(set(values) - {''}):,} groups."
    if gaps := values.count(""):  # A column that is named may have none, so this choice stays with `auto`.
        message += f" The {gaps:,} with no value stand alone."
    else:
        source.implied["data.group_column"] = name, "Its header says that it groups the images."
    source.problems.append(Problem("info", f"{message} data.group_column=none turns that off."))


def _doubt_spellings(source: Source, name: str, values: _Values) -> None:
    """P-07, p-7 and 7 would be three patients, who could lie on both sides of a split."""
    spellings = grouped(filter(None, dict.fromkeys(values)), _however_typed)
    for typed in list(spellings):
        if (prefixed := re.fullmatch(r"\D+(\d+)", typed)) and prefixed[1] in spellings:
            spellings[prefixed[1]] += spellings.pop(typed)
    if twins := [f"{own[0]!r} and {own[1]!r}" for own in spellings.values() if len(own) > 1]:
        _doubt(source, f"These values of {name} seem to be one group: {some(twins, 3)}. Spell each one way.")


def _however_typed(value: str) -> str:
    return re.sub(r"(?<![\d.])0+(?=\d)", "", " ".join(unicodedata.normalize("NFKC", value).casefold().split()))


def _images(source: Source) -> Iterator[str]:
    return (split.name(index) for split in source.splits.values() for index in range(len(split)))


def _refuse_gaps(source: Source, name: str, values: _Values) -> None:
    for image, value in zip(_images(source), values, strict=True):
        if not value:
            fault = "rows that disagree on its" if value is None else "no"
            raise UserError(f"{image} has {fault} {name}, which data.group_column names.")
