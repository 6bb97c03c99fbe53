"""Requests to save or stop that come from outside the schedule: signals, limits and the wall clock."""

import os
import signal
import time
from contextlib import AbstractContextManager, suppress

from runner.errors import Interrupted
from runner.signals import handling
from runner.status import Status
from runner.training.world import World


class Stopper:
    def __init__(
        self,
        world: World,
        *,
        last_step: int | None = None,
        deadline: float | None = None,
        checkpoint_minutes: float | None = None,
    ) -> None:
        """`deadline` is in seconds since the epoch."""
        self.signal = 0
        self._world = world
        self.last_step = last_step
        self._deadline = deadline
        self._interval = checkpoint_minutes and 60 * checkpoint_minutes
        self._saved_at = time.monotonic()
        self._interrupts = 0

    def request(self, step: int) -> str | None:
        """Returns interrupted, paused, checkpoint or None. Every rank gets the same answer."""
        late = self._deadline is not None and time.time() >= self._deadline
        stale = bool(self._interval and time.monotonic() - self._saved_at >= self._interval)
        number, pause, save = self._world.largest(self.signal, int(late), int(stale))
        if number:
            self.signal = number
            return Status.INTERRUPTED
        if pause or (self.last_step is not None and step >= self.last_step):
            return Status.PAUSED
        return "checkpoint" if save else None

    def raise_if_signalled(self) -> None:
        (number,) = self._world.largest(self.signal)
        if number:
            self.signal = number
            raise Interrupted(number)

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def catching_signals(self) -> AbstractContextManager[None]:
        return handling(self._note)

    def _note(self, number: int) -> None:
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            os._exit(128 + number)  # Every write is atomic, so the last checkpoint is safe.
        if not self.signal and self._world.leads:
            with suppress(OSError):
                os.write(2, b"\nSaving at the next step boundary. Ctrl-C again exits at once.\n")
        if not self.signal or number != signal.SIGTERM:  # A warning signal asks for a requeue, so it wins.
            self.signal = number
