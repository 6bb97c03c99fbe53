"""Where a run stands."""

from enum import StrEnum, auto


class Status(StrEnum):
    PENDING = auto()  # a sweep has planned it
    RUNNING = auto()  # also after a kill
    PAUSED = auto()
    PRUNED = auto()  # a tuning trial that was paused at its cut and not taken further
    INTERRUPTED = auto()
    FINISHED = auto()
    DIVERGED = auto()
    FAILED = auto()


SCORED = (Status.FINISHED, Status.DIVERGED)  # divergence is a result
ENDED = (*SCORED, Status.PRUNED)  # a sweep does not wait for these
