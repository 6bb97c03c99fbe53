"""Reads the cells of a table, as spreadsheets, scripts and JSON Lines files hold them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from runner.data.listing import IMAGE_SUFFIXES, is_image_name
from runner.errors import UserError
from runner.text import read_text

MAX_TABLE_BYTES = 2**30
_HEADER_ROWS = 30  # how far down the header may be
_PREVIEW_SIZE = 2**18
_PREVIEW_LINES = 120
_INVISIBLE = "\0\u200b\ufeff"
_FILE_THEN_LABEL = re.compile(rf"(?i)\s*(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})) +(\S.*)")

_Lines = list[tuple[int, list[str]]]  # the rows that are not empty, with their line numbers


@dataclass(frozen=True)
class Table:
    """Holds one way to read a file. In a preview the rows are only the first few, and `in_full` reads them all."""

    path: Path
    separator: str
    header: list[str]  # empty if the first row is data already
    header_line: int
    rows: list[list[str]]
    lines: list[int]  # each row's number in the file

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.header_line}" if self.header_line else str(self.path)

    def column(self, index: int | None) -> list[str]:
        """Returns a column's cells. They are empty where a row is too short, or where there is no such column."""
        return [row[index] if index is not None and index < len(row) else "" for row in self.rows]

    def in_full(self) -> "Table":
        lines = _lines(read_text(self.path, MAX_TABLE_BYTES), self.separator, self.path, strict=True)
        # The header is taken anew, because the fields of JSON Lines are only known once every line is read.
        header = next(cells for number, cells in lines if number == self.header_line) if self.header else []
        return _below(self.path, self.separator, header, self.header_line, lines)

    def refuse_extra_cells(self) -> None:
        width = max(index for index, cell in enumerate(self.header or self.rows[0]) if cell) + 1
        for line, row in zip(self.lines, self.rows, strict=True):
            if any(row[width:]):
                raise UserError(
                    f"{self.path}, line {line} has more cells than the header. Put quotes around a cell that holds "
                    "the separator."
                )


def previews(path: Path) -> list[Table]:
    """Returns the start of the file under each separator and with each row that could be its header, or with none."""
    text = read_text(path, MAX_TABLE_BYTES, quiet=True)
    top = io.StringIO(text[:_PREVIEW_SIZE], newline="").readlines()
    if len(text) > _PREVIEW_SIZE and len(top) > 1:
        top.pop()  # That line is cut short.
    found = []
    for separator in {".jsonl": "{", ".txt": ",;\t| "}.get(path.suffix.lower(), ",;\t|"):
        lines = _lines("".join(top[:_PREVIEW_LINES]), separator, path, strict=False)
        headers = takewhile(_is_above_the_data, lines[: 1 if separator == "{" else _HEADER_ROWS])
        found += [_below(path, separator, cells, number, lines) for number, cells in headers]
        found += [_below(path, separator, [], 0, lines)] if lines and separator != "{" else []
    return found


def json_lines(path: Path, text: str | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each record with its line's number. The file is read unless its `text` is given."""
    text = read_text(path, MAX_TABLE_BYTES) if text is None else text
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line := line.strip().strip(_INVISIBLE):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {number} is not valid JSON: {error}.") from error
            if not isinstance(record, dict):
                raise UserError(f"{path}, line {number} is not a JSON object.")
            yield number, record


def _is_above_the_data(line: tuple[int, list[str]]) -> bool:
    return len(line[1]) == 1 or not any(map(is_image_name, line[1]))


def _below(path: Path, separator: str, header: list[str], header_line: int, lines: _Lines) -> Table:
    """Leaves out comments, and the headers of tables that were pasted together."""
    body = [
        (number, cells)
        for number, cells in lines
        if number > header_line
        and cells != header
        and not (cells[0].startswith("#") and not any(map(is_image_name, cells)))
    ]
    return Table(path, separator, header, header_line, [cells for _, cells in body], [number for number, _ in body])


def _lines(text: str, separator: str, path: Path, strict: bool) -> _Lines:
    """Unless `strict`, the lines end where the text stops making sense under this separator."""
    lines: _Lines = []
    has_invisible = any(character in text for character in _INVISIBLE)
    with nullcontext() if strict else suppress(UserError):
        for number, row in _rows(text, separator, path, strict):
            cells = list(map(str.strip, row))
            if has_invisible:
                cells = [cell.strip(_INVISIBLE) for cell in cells]
            if any(cells):
                lines.append((number, cells))
    return lines


def _rows(text: str, separator: str, path: Path, strict: bool) -> Iterator[tuple[int, list[str]]]:
    if separator == "{":
        records: list[tuple[int, dict[str, Any]]] = []
        with nullcontext() if strict else suppress(UserError):
            records.extend(json_lines(path, text))
        fields = list(dict.fromkeys(field for _, record in records for field in record))
        yield 0, fields
        yield from ((number, [_cell(record.get(field)) for field in fields]) for number, record in records)
    elif separator == " ":  # File names and labels have spaces too, so the name's extension shows where it ends.
        for number, line in enumerate(text.splitlines(), 1):
            if match := _FILE_THEN_LABEL.fullmatch(line):
                yield number, list(match.groups())
            else:
                yield number, [line] if is_image_name(line.strip()) else line.split()
    else:
        yield from _delimited(text, separator, path)


def _delimited(text: str, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader, number = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if reader.line_num > number and any(
                "\n" in cell and separator in cell and re.search(r"(?i)\.(jpe?g|png)\b", cell) for cell in row
            ):
                raise csv.Error("a quote is opened and swallows the next rows")
            yield number, row
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}.") from error


def _cell(value: object) -> str:
    """Writes a JSON value as a table would hold it, with bars between the items of a list."""
    if isinstance(value, list):
        return "|".join(map(_cell, value))
    if isinstance(value, dict):
        return json.dumps(value)
    return "" if value is None else str(value)
