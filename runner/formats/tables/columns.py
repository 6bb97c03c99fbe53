"""Finds which column of a table, or which field of a record, holds the file, the label, the split or the box."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from runner.errors import UserError, nearest, some
from runner.formats.split_finding import SPLIT_NAMES
from runner.formats.tables.csv_table import Table

# The usual names of a column, best first. Two columns with names of the same rank are ambiguous.
Ranks = tuple[str, ...]
Named = Mapping[str, str | None]  # the column that the user has named for each role


def in_order(*names: str) -> Ranks:
    """Gives each name a rank of its own, for a format whose convention says which comes first."""
    return tuple(dict.fromkeys(" ".join(names).split()))


FILE: Ranks = (
    "file filename filepath path image imagename imagepath imagefile img imgname imgpath fname photo",
    "imageid imgid id name",
)
LABEL: Ranks = (
    "label labels class classname labelname category target",
    "classid labelid categoryid",
    "tags tag attributes findings findinglabels",
)
WEAK_LABEL: Ranks = ("categoryname choice choices cls",)  # These yield to columns of 0 and 1.
OBJECT_LABEL = in_order(
    "category categories label labels categoryname categoryid classname classid labelid class classes name"
)
SPLIT: Ranks = ("split subset partition", "set dataset phase isvalid")

# A bare width and height come last, because beside any other pair they are the image's.
_SIZES = ("boxwidth boxheight", "bboxwidth bboxheight", "boxw boxh", "bboxw bboxh", "w h", "width height")
_STARTS = {
    **dict.fromkeys(["bboxx bboxy", "boxx boxy", "x y", "xmin ymin", "left top"], "xywh"),
    **dict.fromkeys(["xcenter ycenter", "cx cy", "centerx centery"], "centre"),
}
_BOX_FORMS = {  # in order of preference
    "xmin ymin xmax ymax": "xyxy",
    "x1 y1 x2 y2 x3 y3 x4 y4": "corners",
    "x0 y0 x1 y1 x2 y2 x3 y3": "corners",
    "x1 y1 x2 y2": "xyxy",
    "x0 y0 x1 y1": "xyxy",
    "left top right bottom": "xyxy",
    "bboxx1 bboxy1 bboxx2 bboxy2": "xyxy",
    **{f"{start} {size}": form for size in _SIZES for start, form in _STARTS.items()},
    "bbox": "list",
}
_ANGLES = ("angle", "theta", "rotation")

NOT_A_LABEL = re.compile(r"|nan|null|n/a|#(n/a|ref!|value!|name\?|div/0!)", re.IGNORECASE)
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # fastai's split column
_label_fields: dict[object, str | None] = {}


class NoColumns(UserError):
    """A table lacks a column that is needed."""


def plain(name: str) -> str:
    """Returns a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def resolve_columns(
    header: Sequence[str],
    usual: Mapping[str, Ranks],
    named: Named,
    place: object,
    needed: Collection[str] = (),
) -> dict[str, int]:
    """Returns the index of each role's column: the one that the user has `named`, or else one with a `usual` name.

    A column has one role, and the user's choices come first. NoColumns is raised if a role that is named or `needed`
    has none.
    """
    names, found = [plain(cell) for cell in header], dict[str, list[int]]()
    for role in sorted(usual, key=lambda role: not named.get(role)):
        taken = {index for indices in found.values() for index in indices}
        free = [index for index, name in enumerate(names) if name and index not in taken]
        if wanted := named.get(role):
            exact = [index for index, cell in enumerate(header) if cell == wanted]
            found[role] = exact or [index for index, name in enumerate(names) if name and name == plain(wanted)]
            if not found[role]:
                raise NoColumns(
                    f"{place} has {some(list(filter(None, header)), 12)}, so data.{role}_column={wanted} is not there."
                    f"{nearest(wanted, header)}"
                )
        else:
            by_rank = ([index for index in free if names[index] in rank.split()] for rank in usual[role])
            found[role] = next(filter(None, by_rank), [])
    for role in needed:
        if not found[role]:
            raise NoColumns(
                f"{place} has no {role} column among {some(list(filter(None, header)), 12)}. Set data.{role}_column."
            )
    for role, indices in found.items():
        if len(indices) > 1:
            raise UserError(
                f"{place}: {some([repr(header[index]) for index in indices])} could each be the {role} column. Set "
                f"data.{role}_column, or rename one."
            )
    return {role: indices[0] for role, indices in found.items() if indices}


@dataclass(frozen=True)
class BoxColumns:
    places: list[int]
    form: str
    angle: int | None


def box_columns(header: list[str]) -> BoxColumns | None:
    """Returns the columns that hold a box, if each row is one."""
    names = [plain(cell) for cell in header]
    found = next((wanted for wanted in _BOX_FORMS if set(wanted.split()) <= set(names)), None)
    if not found or len(names) < 2:
        return None
    angle = next((names.index(name) for name in _ANGLES if name in names), None)
    return BoxColumns([names.index(name) for name in found.split()], _BOX_FORMS[found], angle)


def label_field(fields: tuple[str, ...], usual: Ranks, named: str | None, place: object) -> str | None:
    """Returns the field of a record that holds its label, if there is one."""
    key = fields, usual, named
    if key not in _label_fields:  # A million records have the same fields.
        found = resolve_columns(fields, {"label": usual}, {"label": named}, place)
        _label_fields[key] = fields[found["label"]] if found else None
    return _label_fields[key]


def stated_splits(table: Table, column: int | None, chosen: bool) -> list[str]:
    """Returns the split that each cell of the column stands for.

    The list is empty if the column holds no splits, as a `dataset` that names sources, unless the user has `chosen` it.
    """
    if column is None:
        return []
    name, cells = table.header[column] if table.header else "split", table.column(column)
    values, words = [cell.lower() for cell in cells], SPLIT_NAMES
    if plain(name) == "isvalid":
        words = _IS_VALID
        if sum(words.get(value) == "val" for value in values) > len(values) / 2:
            raise UserError(
                f"{table.path}: {name} is true for most rows, so it may not mark the validation split. Use a column "
                "named split, or rename this one."
            )
    elif not (chosen or plain(name) in SPLIT[0].split() or words.keys() & set(values)):
        return []
    for line, cell, value in zip(table.lines, cells, values, strict=True):
        if value not in words:
            allowed = "true or false" if words is _IS_VALID else "train, val or test"
            raise UserError(f"{table.path}, line {line}: the split is {cell!r}, but must be {allowed}.")
    return [words[value] for value in values]
