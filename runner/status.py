"""Where a run stands."""

from enum import StrEnum, auto


class Status(StrEnum):
    PENDING = auto()  # A sweep has planned it.
    RUNNING = auto()  # A killed run keeps this status.
    PAUSED = auto()
    PRUNED = auto()  # A tuning trial was paused at its cut and not taken further.
    INTERRUPTED = auto()
    FINISHED = auto()
    DIVERGED = auto()
    FAILED = auto()


SCORED = (Status.FINISHED, Status.DIVERGED)  # Divergence is a result.
ENDED = (*SCORED, Status.PRUNED)  # A sweep does not wait for these.
