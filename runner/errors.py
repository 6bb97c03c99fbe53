"""The failures that are shown as a short message instead of a traceback, and the problems that are only noted."""

import difflib
import errno
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MAIN_GUARD = (
    "Where loader processes are spawned, each runs your script again. Put its work under "
    '`if __name__ == "__main__":`, or set data.workers=0.'
)


class UserError(Exception):
    """Bad config or data. The message says what, where and how to mend it. Exit code 2."""


class RunError(Exception):
    """A run diverged, or failed for a cause that the message names. Exit code 1."""


class Interrupted(BaseException):
    """A signal ended the work. Not an Exception, so that no launcher records it and moves on."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@dataclass(frozen=True)
class Problem:
    """Something that was noticed in the data."""

    level: str  # error, warning or info
    message: str


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message that offers the closest spelling, or nothing."""
    spellings = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), spellings, n=1, cutoff=0.6)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def some(items: Sequence[object], limit: int = 5) -> str:
    """The first few items and a count of the rest."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def explained(error: BaseException) -> BaseException:
    """The error with its remedy if it is a known failure of the machine; otherwise unchanged."""
    text = str(error)
    if isinstance(error, UserError | RunError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(
            f"No space left to write {error.filename or 'the output'}. Earlier checkpoints are intact: "
            "free some space, or move the run to a larger disk, and resume."
        )
    if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        return RunError(
            f"Cannot use {error.filename or 'a file'}: {error.strerror}. "
            "Change its permissions, or choose another output_root."
        )
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return RunError(
            "Out of memory. Raise trainer.accumulate (the batch of a step stays the same), or lower "
            "data.eval_batch_size; add allow_changes=true to resume with that. The allocator said: "
            f"{text.partition(chr(10))[0]}"
        )
    if isinstance(error, ValueError) and text.startswith("Expected more than 1 value per channel"):
        return UserError(
            "A BatchNorm layer got one value for each channel, which has no statistics. Give a micro-batch two images "
            "or more (data.batch_size over trainer.accumulate and the ranks), or set trainer.freeze_bn=stats."
        )
    if isinstance(error, RuntimeError) and text.startswith("view size is not compatible"):
        return UserError(
            "The model calls .view() on a tensor whose memory layout does not allow it. Use .reshape(), or set "
            "trainer.channels_last=false."
        )
    if isinstance(error, RuntimeError) and "Timed out waiting" in text and "gloo" in text:
        return RunError(
            "A rank waited for the others for longer than trainer.timeout_minutes. If they were busy, as rank 0 is "
            "while it scores a large set, resume with a higher one."
        )
    if "DataLoader worker (pid" in text:
        return RunError(
            f"A loader process died, most often for lack of memory or of space in /dev/shm. ({text.strip()}) "
            "Resume with fewer, such as data.workers=0: the result is the same."
        )
    return error


def describe(error: BaseException) -> str:
    error = explained(error)
    return str(error) if isinstance(error, UserError | RunError) else f"{type(error).__name__}: {error}"
