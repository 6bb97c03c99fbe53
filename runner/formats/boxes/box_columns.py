"""Reads the numbers in the columns that hold a table's boxes."""

import math
import re
from pathlib import Path

from runner.errors import UserError
from runner.formats.boxes.records import ROTATED, Labelled, hull, number, turned_corners
from runner.formats.tables.box_header import BoxColumns
from runner.formats.tables.columns import NOT_A_LABEL, plain
from runner.formats.tables.csv_table import Table


def upright(values: object, form: str, where: str) -> list[float]:
    """Returns the box as x, y, width and height."""
    if not isinstance(values, list) or len(values) != (8 if form == "corners" else 4):
        raise UserError(f"{where}: a box must be four numbers, not {str(values)[:60]}.")
    box = [number(value, where, "a coordinate") for value in values]
    if form == "corners":
        return hull(box)
    x, y, third, fourth = box
    if form == "xyxy":
        return [x, y, third - x, fourth - y]
    return [x - third / 2, y - fourth / 2, third, fourth] if form == "centre" else box


def in_fractions(boxes: list[list[float]]) -> bool:
    return bool(boxes) and max(map(max, boxes)) <= 1.01 and any(value % 1 for box in boxes for value in box)


def boxes_in(read: Table, columns: BoxColumns, list_form: str, found: Labelled) -> dict[int, list[float]]:
    """Returns the box of each line, by its number. The line of an image with no object has none."""
    table, header, lines = read.path, read.header, list(zip(read.lines, read.rows, strict=True))
    is_list, written = columns.form == "list", {}
    for line, cells in lines:
        values = [_cell(cells, place) for place in columns.places]
        if not all(NOT_A_LABEL.fullmatch(value.strip("[]")) for value in values):
            written[line] = re.split(r"[,\s]+", values[0].strip("[]() ")) if is_list else values
    _refuse_thousands(table, written)
    form = list_form if is_list else columns.form
    boxes = {line: upright(values, form, f"{table}, line {line}") for line, values in written.items()}
    if plain(header[columns.places[0]]) == "x":
        _refuse_centres(table, list(boxes.values()))
    if form == "corners":
        found.note(ROTATED, *(f"{table.name}, line {line}" for line in boxes))
    if columns.angle is not None:
        angles = {line: _cell(cells, columns.angle) for line, cells in lines if line in boxes}
        if form == "centre" and not in_fractions(list(boxes.values())):
            return boxes | _turned(table, boxes, angles, found)
        if any(angle.strip("0.,") for angle in angles.values()):
            found.note("angle column(s) are not used, as only a box with a centre in pixels can be turned", table.name)
    return boxes


def _cell(cells: list[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _refuse_thousands(table: Path, written: dict[int, list[str]]) -> None:
    commas = [(line, value) for line, values in written.items() for value in values if "," in value]
    could_be = all(re.fullmatch(r"[1-9]\d?,\d{3}", value) for _, value in commas)
    if could_be and 0 < len(commas) < sum(map(len, written.values())):
        line, value = commas[0]
        raise UserError(
            f"{table}, line {line}: {value} could be {value.replace(',', '')} or {value.replace(',', '.')}. Save the "
            "table with no thousands separator, or with decimal points."
        )


def _refuse_centres(table: Path, boxes: list[list[float]]) -> None:
    """Fractions under the names x and y are often copied from YOLO's lines, where they are the centre."""
    if in_fractions(boxes) and all(min(x - width / 2, y - height / 2) >= -0.01 for x, y, width, height in boxes):
        raise UserError(
            f"{table}: x and y could be a box's centre, as in YOLO, or its top-left corner. Rename them to x_center "
            "and y_center, or to xmin and ymin."
        )


def _turned(
    table: Path, boxes: dict[int, list[float]], written: dict[int, str], found: Labelled
) -> dict[int, list[float]]:
    angles = {line: number(text or 0, f"{table}, line {line}", "the angle") for line, text in written.items()}
    in_degrees = any(abs(angle) > 6.3 for angle in angles.values()) or not any(angle % 1 for angle in angles.values())
    turned = {}
    for line, angle in angles.items():
        if angle:
            x, y, width, height = boxes[line]
            radians = math.radians(angle) if in_degrees else angle
            turned[line] = hull(turned_corners(x + width / 2, y + height / 2, width, height, radians))
            found.note(
                f"{ROTATED}, with angles in {'degrees' if in_degrees else 'radians'}", f"{table.name}, line {line}"
            )
    return turned
