"""Reads a table that has a row for each box."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from runner.errors import UserError, some
from runner.formats.boxes.box_builder import ROTATED, BoxBuilder, LabelledImage, annotation
from runner.formats.boxes.geometry import in_fractions, turned_hull, upright
from runner.formats.class_names import whole_number
from runner.formats.tables import columns
from runner.formats.tables.columns import NOT_A_LABEL, BoxColumns, Named, box_columns, in_order
from runner.formats.tables.csv_table import Table, previews
from runner.formats.tables.group_column import group_fields, table_cells
from runner.text import class_name, finite_number

UNNAMED = "object"
_NO_LABEL = re.compile(r"(?i)source|area|score|conf(idence)?|(is_?)?(truncated|occluded)|(unnamed:? ?)?0?|index|.*id")
_COLUMNS = {
    "file": in_order(*columns.FILE),
    "label": in_order(
        "label class classname labelname category categoryname labels name classid categoryid cls target"
    ),
    "split": in_order(*columns.SPLIT),
    "crowd": in_order("iscrowd isgroupof crowd difficult"),
    "width": in_order("imagewidth imgwidth width"),
    "height": in_order("imageheight imgheight height"),
}


def box_rows(builder: BoxBuilder, path: Path, named: Named, list_form: str) -> Iterator[LabelledImage]:
    """Yields an image for each row, with its file as it is written. `list_form` is that of a box in one cell."""
    preview, box = next(((one, box) for one in previews(path) if (box := box_columns(one.header))), (None, None))
    if not (preview and box):
        raise UserError(f"{path} has no header that names a box's columns, such as xmin, ymin, xmax and ymax.")
    table = preview.in_full()
    header = ["" if index in (*box.places, box.angle) else cell for index, cell in enumerate(table.header)]
    found = columns.resolve_columns(header, _COLUMNS, named, path, ["file"])
    if not (splits := columns.stated_splits(table, found.get("split"), chosen=False)):
        found.pop("split", None)
    cells = {role: table.column(index) for role, index in found.items()}
    groups = table_cells(table, found.values(), builder.group_column)
    labels = cells.get("label") or _remaining_labels(table, header, set(found.values()), builder.group_column)
    table.refuse_extra_cells()
    boxes = _boxes(builder, table, box, list_form)
    for index, line in enumerate(table.lines):
        place, objects = f"{path}, line {line}", []
        if not cells["file"][index]:
            raise UserError(f"{place} has no file name.")
        if line in boxes:
            objects.append(annotation(f"{path.name}, line {line}", box_label(labels[index], place), boxes[line]))
            if "crowd" in cells:
                crowd = whole_number(cells["crowd"][index])
                objects[0]["iscrowd"] = "0" if crowd == "-1" else crowd  # Open Images writes -1 where nobody looked.
        size = [
            finite_number(cells[side][index] or 0, place, header[found[side]]) if side in cells else 0
            for side in ("width", "height")
        ]
        yield LabelledImage(cells["file"][index], splits[index] if splits else None, size, objects, groups[index])


def box_label(label: object, place: str) -> str:
    if label is None or not (name := _name(str(label))):
        raise UserError(f"{place}: a box has no label.")
    return name


@lru_cache(maxsize=4096)
def _name(label: str) -> str:
    name = whole_number(class_name(label))
    return "" if NOT_A_LABEL.fullmatch(name) else name


def _remaining_labels(table: Table, header: list[str], taken: set[int], group_column: str | None) -> list[str]:
    """With no column of a usual name, the labels are in the one column that is left, if it holds words."""
    if group_column not in (None, "none"):  # The same columns are passed over whether the run names one or finds it.
        grouping = {*group_fields(tuple(header), "auto"), *group_fields(tuple(header), group_column)}
        taken = taken | {index for index, name in enumerate(header) if name in grouping}
    left = [index for index, name in enumerate(header) if index not in taken and not _NO_LABEL.fullmatch(name)]
    words = [index for index in left if any(re.search(r"[^\W\d]{2}", cell) for cell in set(table.column(index)))]
    if left and len(words) != 1:
        raise UserError(f"{table.path}: {some([header[i] for i in left])} could be the label. Set data.label_column.")
    return table.column(words[0]) if words else [UNNAMED] * len(table.rows)


def _boxes(builder: BoxBuilder, table: Table, box: BoxColumns, list_form: str) -> dict[int, list[float]]:
    """Returns the box of each line, by its number. The line of an image with no object has none."""
    path, is_list, written = table.path, box.form == "list", {}
    for line, *values in zip(table.lines, *map(table.column, box.places), strict=True):
        if not all(NOT_A_LABEL.fullmatch(value.strip("[]")) for value in values):
            written[line] = re.split(r"[,\s]+", values[0].strip("[]() ")) if is_list else values
    _refuse_thousands(path, written)
    form = list_form if is_list else box.form
    boxes = {line: upright(values, form, f"{path}, line {line}") for line, values in written.items()}
    if columns.plain(table.header[box.places[0]]) == "x":
        _refuse_centres(path, list(boxes.values()))
    if form == "corners":
        builder.note(ROTATED, *(f"{path.name}, line {line}" for line in boxes))
    if box.angle is not None:
        angles = {line: cell for line, cell in zip(table.lines, table.column(box.angle), strict=True) if line in boxes}
        if form == "centre" and not in_fractions(list(boxes.values())):
            _turn(builder, path, boxes, angles)
        elif any(angle.strip("0.,") for angle in angles.values()):
            builder.doubt(
                f"{path} has angles that cannot be used, as only a box with a centre in pixels can be turned. Give the "
                "columns x_center, y_center, width and height, or remove the angles."
            )
    return boxes


def _refuse_thousands(path: Path, written: dict[int, list[str]]) -> None:
    commas = [(line, value) for line, values in written.items() for value in values if "," in value]
    could_be = all(re.fullmatch(r"[1-9]\d?,\d{3}", value) for _, value in commas)
    if could_be and 0 < len(commas) < sum(map(len, written.values())):
        line, value = commas[0]
        raise UserError(
            f"{path}, line {line}: {value} could be {value.replace(',', '')} or {value.replace(',', '.')}. Save the "
            "table with no thousands separator, or with decimal points."
        )


def _refuse_centres(path: Path, boxes: list[list[float]]) -> None:
    """Fractions under the names x and y are often copied from YOLO's lines, where they are the centre."""
    if in_fractions(boxes) and all(min(x - width / 2, y - height / 2) >= -0.01 for x, y, width, height in boxes):
        raise UserError(
            f"{path}: x and y could be a box's centre, as in YOLO, or its top-left corner. Rename them to x_center "
            "and y_center, or to xmin and ymin."
        )


def _turn(builder: BoxBuilder, path: Path, boxes: dict[int, list[float]], cells: dict[int, str]) -> None:
    """Replaces each box that has an angle by its upright hull."""
    angles = {line: finite_number(cell or 0, f"{path}, line {line}", "the angle") for line, cell in cells.items()}
    in_degrees = any(abs(angle) > 6.3 for angle in angles.values()) or not any(angle % 1 for angle in angles.values())
    unit = "degrees" if in_degrees else "radians"
    for line, angle in angles.items():
        if angle:
            x, y, width, height = boxes[line]
            radians = math.radians(angle) if in_degrees else angle
            boxes[line] = turned_hull(x + width / 2, y + height / 2, width, height, radians)
            builder.note(f"{ROTATED}, with angles in {unit}", f"{path.name}, line {line}")
