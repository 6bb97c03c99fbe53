"""Estimates how long a run has left, with the evaluations that are still to come."""

import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace

from runner.loading.batches import EvalBatches
from runner.training.cadence import Cadence
from runner.training.evaluation import predictions_of
from runner.training.precision import Precision
from runner.training.state import TrainState
from runner.training.world import World

_SECONDS_OF_STEPS = 3.0  # The steps are timed for this long, or for a tenth of the run, before there is an estimate.
_SECONDS_OF_EVALUATION = 0.5
_WORTH_TIMING = 30.0  # A run with fewer seconds of steps left does not stop to time evaluation.
_FORWARD_FRACTION = 1 / 3  # It takes an image's evaluation to cost this much of its training.


class Forecast:
    """One rank makes it alone. It changes nothing that the run depends on."""

    def __init__(
        self, state: TrainState, cadence: Cadence, batches: Mapping[str, EvalBatches], precision: Precision
    ) -> None:
        self._state, self._cadence, self._batches, self._precision = state, cadence, batches, precision
        self._first: tuple[int, float] | None = None  # the step and the time from which steps are timed
        self._timed_image: float | None = None  # the seconds of one image's evaluation, before a whole one was made

    def seconds_left(self) -> tuple[float, float] | None:
        """Returns the seconds of steps and of evaluation that are left, once they can be told. Call it after steps."""
        progress, clock = self._state.progress, self._state.clock
        now = time.perf_counter() - progress.seconds.get("evaluation", 0.0)
        if self._first is None:  # The first step also starts the workers, and chooses or compiles kernels.
            self._first = progress.step, now
        steps, seconds, left = progress.step - self._first[0], now - self._first[1], clock.total_steps - progress.step
        if not steps or not left or (seconds < _SECONDS_OF_STEPS and 10 * steps < left):
            return None
        return left * seconds / steps, self._evaluation_left(seconds / steps, left)

    def _evaluation_left(self, step_seconds: float, steps_left: int) -> float:
        state, cadence = self._state, self._cadence
        progress, clock = state.progress, state.clock
        images = {name: len(batches.dataset) for name, batches in self._batches.items()}
        each_time = images["val"] * (2 if state.ema else 1)
        done = cadence.evaluations_until(clock, progress.step)
        to_come = each_time * (cadence.evaluations_until(clock, clock.total_steps) - done) + images.get("test", 0)
        if done:
            return to_come * progress.seconds.get("evaluation", 0.0) / (done * each_time)
        if self._timed_image is None and step_seconds * steps_left >= _WORTH_TIMING:
            self._timed_image = self._time_an_image(step_seconds) / state.world.size
        return to_come * (self._timed_image or _FORWARD_FRACTION * step_seconds / clock.batch_size)

    def _time_an_image(self, step_seconds: float) -> float:
        """Evaluates a few batches, which on a slow machine are smaller than the run's."""
        assert self._first is not None
        state, val, start = self._state, self._batches["val"], time.perf_counter()
        affordable = int(_SECONDS_OF_EVALUATION * state.clock.batch_size / state.world.size / step_seconds)
        size = max(1, min(val.batch_size, affordable, len(val.dataset) // 2))
        times = [start]
        made = predictions_of(state.model, state.task, replace(val, batch_size=size), self._precision, World())
        with closing(made):
            for _ in made:
                times.append(time.perf_counter())
                if times[-1] - times[1] >= _SECONDS_OF_EVALUATION:
                    break
        self._first = self._first[0], self._first[1] + time.perf_counter() - start  # This was no step's time.
        timed = times[1:] if len(times) > 2 else times  # The first batch warms up.
        return (timed[-1] - timed[0]) / min(size * (len(timed) - 1), len(val.dataset))
