"""The entry point, which finds the command, and turns what it raises into a message and an exit code."""

import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence

from runner.errors import Interrupted, RunError, UserError, explained
from runner.machine import collect_garbage_seldom
from runner.signals import HANG_UP, STOP_SIGNALS, handling
from runner.terminal import logging_to_terminal, remember_program

log = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        remember_program(sys.argv[0])
        arguments = sys.argv[1:]
        collect_garbage_seldom()
        warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF data")  # Pillow still reads the picture.
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")  # A name must not crash an ASCII terminal.
    with logging_to_terminal(), handling(_interrupt, set(STOP_SIGNALS) - {signal.SIGINT, HANG_UP}):
        try:
            if arguments and re.fullmatch(r"[A-Za-z][\w-]*", arguments[0]):
                from runner.cli.commands import run_command

                return run_command(arguments)
            from runner.cli.train import run_hydra

            return run_hydra(arguments)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except Interrupted as interruption:
            return 128 + interruption.signal
        except Exception as raised:
            error = explained(raised)
            if not isinstance(error, UserError | RunError):
                raise
            log.error(str(error), exc_info=os.environ.get("HYDRA_FULL_ERROR") == "1")
            return 2 if isinstance(error, UserError) else 1


def _interrupt(number: int) -> None:
    """Outside the training loop there is nothing to save, but locks and helpers must still be released."""
    raise Interrupted(number)
