"""The image sizes that a real-time transformer detector can take."""

from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from runner.errors import UserError


@dataclass(frozen=True)
class Sides:
    """The valid sides of a square image: the multiples of `step`, from `least` on."""

    step: int = 1
    least: int = 1

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """Returns the rule for a config of transformers, or None if its model takes images of any shape."""
        if hasattr(config, "feat_strides"):  # RT-DETR and D-FINE double each feature map to join it to the next.
            strides, step = config.feat_strides, max(config.feat_strides)
        elif config.model_type == "rf_detr":  # Its windows of attention hold whole patches.
            patch = config.backbone_config.patch_size
            strides, step = [patch], patch * config.backbone_config.num_windows
        else:
            return None
        # Each query starts from a cell of its own in the feature maps.
        enough = (
            side for side in count(step, step) if sum((side // one) ** 2 for one in strides) >= config.num_queries
        )
        return cls(step, next(enough))

    def nearest(self, side: int) -> int:
        return max(self.least, round(side / self.step) * self.step)

    def around(self, side: int, fraction: float) -> list[int]:
        """Returns `side`, and the valid sides that differ from it by at most that fraction, in rising order."""
        reach = int(side * fraction / self.step) * self.step
        return [one for one in range(side - reach, side + reach + 1, self.step) if one >= min(side, self.least)]

    def require(self, side: int) -> None:
        if side == self.nearest(side):
            return
        below = side - side % self.step
        close = sorted({self.nearest(below), self.nearest(below + self.step)})
        raise UserError(
            f"This model cannot take data.image_size={side}. It needs a multiple of {self.step} that is at least "
            f"{self.least}. Use {' or '.join(map(str, close))}."
        )
