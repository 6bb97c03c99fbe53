"""Follows a run's loss and gradient from its first step on, in a few numbers that its checkpoints keep.

The history cannot serve for this: its rows are means over many steps, and the first may already hide a blow-up.
"""

from runner.storage.records import Climb, Trend

_CLIMB = 4  # A loss has climbed once it is this many times the first.


def follow(trend: Trend, step: int, loss: float, grad_norm: float) -> None:
    """Notes a step whose loss was finite."""
    if trend.first is None:
        trend.first = trend.smoothed = trend.lowest = loss
    high = times(trend.first, _CLIMB)
    trend.smoothed += 0.1 * (min(loss, high) - trend.smoothed)  # Without the cap, one spike would linger for long.
    trend.lowest = min(trend.lowest, trend.smoothed)
    if grad_norm:
        trend.gradient_step = step
    if loss <= times(trend.lowest, 1.5):
        trend.calm_step, trend.calm_loss = step, loss

    climb = trend.climb
    if loss > high and (climb is None or climb.recovered):
        climb = trend.climb = Climb(trend.calm_step, trend.calm_loss, step, loss)
    if climb and not climb.recovered:
        climb.peak = max(climb.peak, loss)
        climb.lasted |= step - trend.calm_step > 1
        climb.recovered = loss <= high and is_learning(trend)


def times(loss: float, factor: float) -> float:
    """Returns the level that counts as `factor` times a loss.

    A ratio says nothing of a loss that is negative or near zero, so the rise is measured in units of at least 1.
    """
    return loss + (factor - 1) * max(abs(loss), 1.0)


def is_learning(trend: Trend) -> bool:
    """Returns whether the loss is small, or clearly below where it began. A dead network's only returns to there."""
    first = trend.first or 0.0
    return trend.smoothed < max(first - 0.2 * abs(first), 0.5)


def is_runaway(trend: Trend) -> bool:
    """Returns whether the loss has been ten times the first, and the run has not got over that."""
    climb = trend.climb
    return climb is not None and not climb.recovered and climb.peak > times(trend.first or 0.0, 10)
