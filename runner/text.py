"""Reads text files as people save them, and keeps foreign text harmless when it is shown."""

import logging
import math
import os
import re
import unicodedata
from pathlib import Path

from bs4 import UnicodeDammit

from runner.errors import UserError

log = logging.getLogger(__name__)

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def read_text(path: str | Path, max_bytes: int, quiet: bool = False) -> str:
    """Returns the file's text. Unless `quiet`, the log names the encoding if the file does not tell it itself."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > max_bytes:
                raise UserError(f"{path} has {size:,} bytes, above the limit of {max_bytes:,}.")
            raw = file.read()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) <= 4 and not raw.strip(b"\0\xef\xbb\xbf\xfe\xff"):  # The library complains about empty text.
        return ""
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
    if not (quiet or str(decoded.original_encoding).startswith("utf")):
        log.info(f"{path} was read as {decoded.original_encoding}. If names look wrong, save it as UTF-8.")
    # Ctrl-Z is the end-of-file mark that `copy` and old editors append on Windows.
    return (decoded.unicode_markup or "").lstrip("\ufeff").rstrip("\x1a")


def read_lines(path: str | Path, max_bytes: int) -> list[str]:
    """Returns the lines that are not blank, without the spaces around them."""
    return [line for line in map(str.strip, read_text(path, max_bytes).splitlines()) if line]


def class_name(text: str) -> str:
    """Returns a name's one spelling. macOS stores accented letters decomposed, and some exports pad with NULs."""
    return unicodedata.normalize("NFC", text).strip("\0").strip()


def finite_number(text: object, place: str, what: str) -> float:
    """Reads a number, which may have a decimal comma. `place` and `what` name it if it is refused."""
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        fault = "missing" if text in (None, "") else f"{str(text)[:40]!r}, not a number"
        raise UserError(f"{place}: {what} is {fault}.")
    return value


def printable(text: str) -> str:
    """Returns the text with control characters spelled out, so that a name cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def inert_cell(value: object) -> object:
    """Returns a CSV cell that a spreadsheet shows as text and never runs as a formula."""
    if isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")):
        return f"'{value}"
    return value


def file_stem(text: str, limit: int = 80) -> str:
    """Returns the text as one harmless path component."""
    stem = re.sub(r"[^\w.,=+-]+", "_", text).strip(".")
    return stem.encode()[:limit].decode(errors="ignore") or "_"
