"""Decides which evaluation is the best, and when to stop early."""

import logging
from dataclasses import dataclass

from runner.errors import UserError, nearest
from runner.metrics import Metrics, is_finite
from runner.storage.records import Best, ProgressRecord, Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Monitor:
    metric: str
    mode: str
    patience: int | None

    def review(self, scores: Metrics, progress: ProgressRecord) -> Metrics:
        """Notes a new best in `progress`, and returns the scores with `val/best`.

        A `val/` metric lets the live and the averaged weights compete; a `val_ema/` one takes the average only.
        """
        if self.metric not in scores:
            raise UserError(
                f"monitor.metric={self.metric} is not among the task's metrics: {', '.join(scores)}."
                f"{nearest(self.metric, scores)}"
            )
        prefix, _, name = self.metric.partition("/")
        sign = 1 if self.mode == "max" else -1
        progress.evaluations_since_best += 1
        competing: list[Weights] = ["ema"] if prefix == "val_ema" else ["model", "ema"]
        for weights in competing:
            split = "val_ema" if weights == "ema" else "val"
            value = scores.get(f"{split}/{name}")
            if not is_finite(scores.get(f"{split}/loss", 0.0)):
                log.warning(f"{split}/loss is not finite at step {progress.step}, so these weights cannot be the best.")
            elif is_finite(value) and (progress.best is None or sign * value > sign * progress.best.value):
                progress.best = Best(progress.step, self.metric, value, weights, dict(scores))
                progress.evaluations_since_best = 0
        return scores | {"val/best": progress.best.value if progress.best else None}

    def out_of_patience(self, progress: ProgressRecord) -> bool:
        return self.patience is not None and progress.evaluations_since_best >= self.patience
