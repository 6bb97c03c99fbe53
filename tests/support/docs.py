"""Reads the README and the manual: their blocks of code, their commands, their inline code and their tables."""

import re
import shlex

from support import ROOT

PAGES = ["README.md", *sorted(f"docs/{file.name}" for file in ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```")
_SPAN = re.compile(r"`([^`]+)`")


def blocks(page):
    """Returns the language and the text of each block."""
    return _BLOCK.findall((ROOT / page).read_text())


def commands_in(language, text):
    """Returns the words of each command. In a console block the lines without a prompt are output."""
    lines = text.replace("\\\n", " ").splitlines()
    if language == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    return [words for line in lines for part in line.split("&&") if (words := shlex.split(part, comments=True))]


def prose(page):
    return _BLOCK.sub("", (ROOT / page).read_text())


def spans_in(text):
    return [" ".join(span.split()) for span in _SPAN.findall(text)]


def spans():
    """Returns all the inline code of all pages, without repeats."""
    return sorted({span for page in PAGES for span in spans_in(prose(page))})


def tables():
    """Yields each table's header and rows, as lists of cells."""
    for page in PAGES:
        for table in re.findall(r"(?m)(?:^\|.*\n)+", prose(page)):
            header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
            yield header, rows
