"""The failures that are shown as a short message instead of a traceback, and the problems that are only noted."""

import difflib
import errno
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MAIN_GUARD = (
    "Where loader processes are spawned, each runs your script again. Put its work under "
    '`if __name__ == "__main__":`, or set data.workers=0.'
)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FORBIDDEN = (errno.EROFS, errno.EACCES, errno.EPERM)
_BLOCKED = (errno.ENOTDIR, errno.EEXIST)  # A file lies where a folder is needed.
# These are the words of torch's allocators, of C++'s, and of cuBLAS and cuDNN.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|bad_alloc|_ALLOC(ATION)?_FAILED")
_NOT_DETERMINISTIC = re.compile(r"(.+) does not have a deterministic implementation")


class UserError(Exception):
    """The config or the data is bad. The message says what, where and how to mend it. The exit code is 2."""


class RunError(Exception):
    """A run diverged, or failed for a cause that the message names. The exit code is 1."""


class EvaluationTooLarge(RunError):
    """A batch ran out of memory as it was evaluated."""


class Interrupted(BaseException):
    """A signal ended the work. This is not an Exception, so that no launcher records it and moves on."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@dataclass(frozen=True)
class Problem:
    """Something that was noticed in the data."""

    level: str  # error, warning or info
    message: str

    def log(self, logger: logging.Logger) -> None:
        logger.log(logging.INFO if self.level == "info" else logging.WARNING, self.message)


def are_many(count: int, total: int) -> bool:
    """Returns whether that many faults are more than slips: five or more, and over a fifth of the total."""
    return count >= 5 and 5 * count > total


def refusal_of_doubt(message: str) -> str:
    """Returns the error for what probably gives a wrong result, although only the user can know."""
    return f"{message} To go on as it is, add allow_doubts=true."


def doubt(message: str, allowed: bool, logger: logging.Logger) -> None:
    """Refuses what probably gives a wrong result, or warns of it if allow_doubts has `allowed` it."""
    if not allowed:
        raise UserError(refusal_of_doubt(message))
    logger.warning(message)


def nearest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known spelling, or an empty string if none is close."""
    spellings = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), spellings, n=1, cutoff=0.6)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def some(items: Sequence[object], limit: int = 5) -> str:
    """Returns the first few items and a count of the rest."""
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


@contextmanager
def using_cache(folder: str | Path, variable: str) -> Iterator[None]:
    """Names a full or unwritable cache as the cause of a failure. `variable` is the one that moves this cache."""
    try:
        yield
    except Exception as error:
        if (reason := disk_failure(error)) is None:
            raise
        raise RunError(
            f"The cache {folder} cannot be written: {reason}. Mend that, or set {variable} to another folder."
        ) from error


def disk_failure(error: BaseException | None) -> str | None:
    """Returns the system's words for a full or unwritable disk, also if a library has wrapped or only quoted them."""
    while error is not None and not isinstance(error, UserError | RunError):
        # A firewall's refusal has the same numbers as a folder's, but names no file.
        if isinstance(error, OSError) and (
            error.errno in _FULL or (error.filename and error.errno in (*_FORBIDDEN, *_BLOCKED))
        ):
            return error.strerror
        for number in (*_FULL, errno.EROFS, errno.EACCES):
            if f"{os.strerror(number)} (os error {number})" in str(error):
                return os.strerror(number)
        error = error.__cause__
    return None


def _no_space(error: OSError) -> str:
    """Only a run's own file calls for advice about its checkpoints."""
    if not error.filename:
        return f"A write failed: {error.strerror}. Free some space, and repeat the command."
    file = Path(str(error.filename))
    if file.parent.name == "checkpoints" or os.path.exists(file.parent / "meta.json"):
        return (
            f"No space left to write {file}. Earlier checkpoints are intact: "
            "free some space, or move the run to a larger disk, and resume."
        )
    return f"No space left to write {file}. Free some space on that disk, and repeat the command."


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = type(error).__name__ == "OutOfMemoryError"  # This file must not import torch.
    return is_torchs or isinstance(error, MemoryError | EvaluationTooLarge) or bool(_NO_MEMORY.search(str(error)))


def allocator_said(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, EvaluationTooLarge) else error
    return f"The allocator said: {str(cause).partition(chr(10))[0] or type(cause).__name__}"


def not_deterministic(finding: str) -> UserError:
    return UserError(
        f"trainer.deterministic=true needs a deterministic form of every operator, and {finding}. Set "
        "trainer.deterministic=false. A resumed run may then differ in rounding, and steps cannot be replayed."
    )


def explained(error: BaseException) -> BaseException:
    """Returns a known failure of the machine as an error that names its remedy, and any other error unchanged."""
    text = str(error)
    if isinstance(error, UserError | RunError):
        return error
    if isinstance(error, OSError) and error.errno in _FULL:
        return RunError(_no_space(error))
    if isinstance(error, OSError) and error.errno in _FORBIDDEN:
        return RunError(
            f"Cannot use {error.filename or 'a file'}: {error.strerror}. "
            "Change its permissions, close any program that holds it open, or choose another place."
        )
    if isinstance(error, OSError) and error.errno == errno.EIO:
        return RunError(f"Cannot use {error.filename or 'a file'}: {error.strerror}. Check that disk.")
    if is_out_of_memory(error):
        return RunError(
            "Out of memory. For training, trainer.accumulate=auto splits the batch of a step until it fits. For "
            f"evaluation, lower data.eval_batch_size. {allocator_said(error)}"
        )
    if isinstance(error, RuntimeError) and (operator := _NOT_DETERMINISTIC.search(text)):
        return not_deterministic(f"torch has none of {operator[1]}, which this run uses")
    if "device-side assert triggered" in text:
        return RunError(
            "A CUDA kernel refused its input, most often a label or an index that is out of range. The GPU reports "
            "that late and cannot say where. The same command with trainer.device=cpu names the place."
        )
    if isinstance(error, ValueError) and text.startswith("Expected more than 1 value per channel"):
        return UserError(
            "A BatchNorm layer got one value for each channel, which has no statistics. Give a micro-batch two images "
            "or more (data.batch_size over trainer.accumulate and the ranks), or set trainer.freeze_bn=stats."
        )
    if isinstance(error, RuntimeError) and re.search("Kernel size can't be greater|Output size is too small", text):
        return UserError(
            "The images are too small for this model, which shrinks them to nothing. Raise data.image_size."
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
