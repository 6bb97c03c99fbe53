"""Finds which column of a table, or which field of a record, holds the file, the label or the split."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from runner.errors import UserError, nearest, some
from runner.formats.split_finding import SPLIT_NAMES

# The usual names of a column, best first. Two columns with names of the same rank are ambiguous.
Ranks = tuple[str, ...]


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
WEAK_LABEL: Ranks = ("categoryname choice choices cls",)  # these yield to columns of 0 and 1
OBJECT_LABEL = in_order(
    "category categories label labels categoryname categoryid classname classid labelid class classes name"
)
SPLIT: Ranks = ("split subset partition", "set dataset phase isvalid")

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
    named: Mapping[str, str | None],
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


def label_field(fields: tuple[str, ...], usual: Ranks, named: str | None, place: object) -> str | None:
    """Returns the field of a record that holds its label, if there is one."""
    key = fields, usual, named
    if key not in _label_fields:  # a million records have the same fields
        found = resolve_columns(fields, {"label": usual}, {"label": named}, place)
        _label_fields[key] = fields[found["label"]] if found else None
    return _label_fields[key]


def stated_splits(name: str, cells: Sequence[str], lines: Sequence[int], table: object, chosen: bool) -> list[str]:
    """Returns the split that each cell of the column `name` stands for.

    The list is empty if the column holds no splits, as a `dataset` that names sources, unless the user has `chosen` it.
    """
    values, words = [cell.lower() for cell in cells], SPLIT_NAMES
    if plain(name) == "isvalid":
        words = _IS_VALID
        if sum(words.get(value) == "val" for value in values) > len(values) / 2:
            raise UserError(
                f"{table}: {name} is true for most rows, so it may not mark the validation split. Use a column named "
                "split, or rename this one."
            )
    elif not (chosen or plain(name) in SPLIT[0].split() or words.keys() & set(values)):
        return []
    for line, cell, value in zip(lines, cells, values, strict=True):
        if value not in words:
            allowed = "true or false" if words is _IS_VALID else "train, val or test"
            raise UserError(f"{table}, line {line}: the split is {cell!r}, but must be {allowed}.")
    return [words[value] for value in values]
