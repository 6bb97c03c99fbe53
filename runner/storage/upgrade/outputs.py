"""Recognises the pages, tables and pictures that format 1 left in a run or sweep without recording them."""

from pathlib import Path

_PAGE_MARK = b"content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:\""


def vouching_file(command: str, file: Path, in_a_run: bool) -> Path | None:
    """Returns the file that shows that `command` wrote this one, provided that no record speaks of either."""
    if command == "training":
        is_ours = file.parent.name != "mistakes" or file.with_name("table.json").is_file()
        return file if is_ours else None
    if command == "compare":
        return _if_a_page(file)
    if command == "eval" and in_a_run:  # Its page is written last, and vouches for the tables beside it.
        return _if_a_page(file.with_name("report.html"))
    return None


def _if_a_page(file: Path) -> Path | None:
    if not file.is_file():
        return None
    with file.open("rb") as stream:
        return file if _PAGE_MARK in stream.read(1024) else None
