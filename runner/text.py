"""Reading text files as people save them, and keeping foreign text harmless when it is shown."""

import json
import logging
import math
import re
import unicodedata
from pathlib import Path

from charset_normalizer import from_bytes

from runner.errors import UserError

log = logging.getLogger(__name__)

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text, from UTF-8, UTF-16, UTF-32 or Windows-1252."""
    try:
        size = path.stat().st_size
        if size > max_bytes:
            raise UserError(f"{path} has {size:,} bytes, above the limit of {max_bytes:,}.")
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    # Left to judge by the look of the text, the library takes some UTF-8 tables for Windows-1252 and gives up on
    # COCO's masks. So it gets two candidates, and a sample of one character.
    candidates = [json.detect_encoding(raw).removesuffix("-sig"), "cp1252"]
    text = from_bytes(
        raw, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=candidates, preemptive_behaviour=False
    ).best()
    if text is None:
        raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    if text.encoding == "cp1252":
        log.warning(f"{path} is not UTF-8, so it was read as Windows-1252. If names look wrong, save it as UTF-8.")
    # Ctrl-Z is the end-of-file mark that `copy` and old editors append on Windows.
    return str(text).lstrip("\ufeff").rstrip("\x1a")


def class_name(text: str) -> str:
    """macOS stores accented letters decomposed, and fixed-width exports pad with NULs."""
    return unicodedata.normalize("NFC", text).strip("\0").strip()


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a name cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text)


def inert_cell(value: object) -> object:
    """A CSV cell that a spreadsheet shows as text and never runs as a formula."""
    if isinstance(value, str) and (value.lstrip()[:1] in tuple("=+-@") or value[:1] in ("\t", "\r")):
        return f"'{value}"
    return value


def file_stem(text: str, limit: int = 80) -> str:
    """The text as one harmless path component."""
    stem = re.sub(r"[^\w.,=+-]+", "_", text).strip(".")
    return stem.encode()[:limit].decode(errors="ignore") or "_"
