"""Everything that reaches the terminal: results on standard output, the log on standard error."""

import logging
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runner.text import printable

_PROGRAM = "RUNNER_PROGRAM"  # This is an environment variable, so that ranks and launched jobs inherit it.


class LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.kind = "" if record.levelno < logging.WARNING else f"{record.levelname.capitalize()}: "
        return printable(super().format(record))


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        stream = sys.stderr  # The progress bar swaps the stream while it runs.
        try:
            text = self.format(record)
            print(_wrapped(text, stream) if getattr(record, "wrap", False) else text, file=stream, flush=True)
        except OSError:
            self.handleError(record)  # A closed terminal must not cost the run.


@contextmanager
def logging_to_terminal(part: str = "runner") -> Iterator[None]:
    """Shows the package's warnings for the block, and all that `part` logs. Only rank 0 speaks, apart from errors."""
    logger = logging.getLogger("runner")
    if any(isinstance(handler, _StandardError) for handler in logger.handlers):
        yield
        return
    handler = _StandardError(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    handler.setFormatter(LogFormat("%(kind)s%(message)s"))
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith(part))
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def collected_log() -> Iterator[list[logging.LogRecord]]:
    """Also keeps what is logged in the block, as during set-up, when train.log cannot exist yet."""
    handler = BufferingHandler(10_000)
    logging.getLogger("runner").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("runner").removeHandler(handler)


def say(text: str, wrap: bool = False) -> None:
    print(_wrapped(printable(text), sys.stdout) if wrap else printable(text), flush=True)


def terminal_width(stream: TextIO) -> int | None:
    try:
        return os.get_terminal_size(stream.fileno()).columns or None
    except (OSError, ValueError):  # The stream is a file or a pipe.
        return None


def _wrapped(text: str, stream: TextIO) -> str:
    """Breaks prose between words, which a terminal does not. A command must stay on one line to be pasted."""
    width = terminal_width(stream)
    if not width:
        return text
    indent = text[: len(text) - len(text.lstrip(" "))]
    return textwrap.fill(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], names: int | None = None) -> None:
    """With `names`, the columns after that many hold figures, which stand to the right and are never folded."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=names is not None)
    for index, title in enumerate(header):
        holds_figures = names is not None and index >= names
        table.add_column(
            Text(printable(title)), overflow="fold", no_wrap=holds_figures, justify="right" if holds_figures else "left"
        )
    for row in rows:
        table.add_row(*(Text(printable(figure(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 250).print(table)


def figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.4g}"
    return "-" if value is None else str(value)


def remember_program(script: str) -> None:
    """Notes how the user started the runner, for the commands that it prints."""
    if Path(script).name == "run.py":
        words = [_short(sys.executable), script]
    elif Path(script).stem == "runner":
        words = [_short(script)]
    else:
        return
    os.environ[_PROGRAM] = shlex.join(words)


def command(*arguments: object) -> str:
    """Returns a runner command that works when pasted into the user's shell."""
    program = os.environ.get(_PROGRAM) or shlex.join([_short(sys.executable), "-m", "runner"])
    return f"{program} {shlex.join(_nearby(a) if isinstance(a, Path) else str(a) for a in arguments)}"


def shell_path(path: Path) -> str:
    return shlex.quote(_nearby(path))


def _nearby(path: Path) -> str:
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    text = str(path.relative_to(Path.cwd()))
    return f"./{text}" if text.startswith("-") else text


def _short(program: str) -> str:
    name = Path(program).name
    return name if shutil.which(name) == program else program
