"""Decides which samples each step takes."""

import numpy as np

from runner.clock import Clock
from runner.errors import UserError
from runner.loading.samplers import Sampler

_ASPECT_EDGES = 2 ** np.linspace(-1, 1, 7)


class Order:
    """Computes any step's dataset indices directly, so that a resumed run replays nothing."""

    def __init__(self, sampler: Sampler, clock: Clock, size: int, aspect_ratios: np.ndarray | None = None) -> None:
        self.clock = clock
        self.sampler = sampler
        self._size = size
        self._shapes = None if aspect_ratios is None else np.digitize(aspect_ratios, _ASPECT_EDGES)
        self._cached: tuple[int, np.ndarray] = (-1, np.empty(0))

    def indices(self, step: int) -> np.ndarray:
        position, end = step * self.clock.batch_size, (step + 1) * self.clock.batch_size
        parts = []
        while position < end:
            epoch, offset = divmod(position, self.clock.pass_length)
            parts.append(self._pass(epoch)[offset : offset + end - position])
            position += len(parts[-1])
        return np.concatenate(parts)

    def _pass(self, epoch: int) -> np.ndarray:
        """Returns the indices of one pass over the data, grouped by aspect ratio if that was asked for."""
        if self._cached[0] != epoch:
            order = np.asarray(self.sampler.order(epoch), dtype=np.int64)
            if order.shape != (len(self.sampler),) or order.min() < 0 or order.max() >= self._size:
                raise UserError(
                    f"The sampler's order({epoch}) must give len(sampler) = {len(self.sampler)} indices from 0 to "
                    f"{self._size - 1}, but gave {len(order)}: {order[:8].tolist()}..."
                )
            order = order[: self.clock.pass_length]
            if self._shapes is not None:
                # The first samples complete the previous pass's last batch, so the grouping starts after them.
                straddling = -epoch * self.clock.pass_length % self.clock.batch_size
                order = np.concatenate(
                    [order[:straddling], _grouped(order[straddling:], self._shapes, self.clock.batch_size)]
                )
            self._cached = (epoch, order)
        return self._cached[1]


def _grouped(order: np.ndarray, shapes: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns the samples reordered into batches of one shape. Those that fill no batch go last, sorted by shape."""
    result: list[int] = []
    waiting: dict[int, list[int]] = {}
    for index, shape in zip(order.tolist(), shapes[order].tolist(), strict=True):
        waiting.setdefault(shape, []).append(index)
        if len(waiting[shape]) == batch_size:
            result += waiting.pop(shape)
    return np.array(result + [index for shape in sorted(waiting) for index in waiting[shape]], dtype=np.int64)
