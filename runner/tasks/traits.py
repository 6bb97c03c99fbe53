"""What reports must know about the tasks' metrics, which they tell by name. This imports no torch."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class MetricTraits:
    moves_by_one_image: bool = False  # It is the fraction of the images that are right.
    averages_classes: bool = False  # It is a mean over classes, which cannot be pooled from folds.
    is_detail: bool = False  # It is left out of the terminal's line for an evaluation.
    validation_caution: str = ""  # This says why its value on validation is too good.


def traits_of(metric: str, metrics: Collection[str] = ()) -> MetricTraits:
    """Returns the traits of one of a run's `metrics`. The names have no prefix such as `val/`."""
    if "mAP" in metrics and metric.endswith("_f1"):
        caution = "Validation F1 is too high, since its thresholds are chosen on the same images. val/mAP needs none."
        return MetricTraits(averages_classes="macro" in metric, validation_caution=caution)
    is_coco = metric.startswith(("bbox_", "segm_", "keypoints_"))
    return MetricTraits(
        moves_by_one_image=metric.endswith(("top1", "top5")),
        averages_classes="AP" in metric or "AR" in metric,
        is_detail=is_coco and not metric.endswith(("_AP", "_AP50", "_AP75")),
    )
