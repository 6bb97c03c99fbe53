"""Describes a detector's metrics to the reports."""

from collections.abc import Collection

from runner.tasks.traits import MetricTraits


def traits_of(metric: str, metrics: Collection[str]) -> MetricTraits | None:
    if "AP" not in metric and "AR" not in metric:
        return None
    is_coco = metric.startswith(("bbox_", "segm_", "keypoints_"))
    return MetricTraits(averages_classes=True, is_detail=is_coco and not metric.endswith(("_AP", "_AP50", "_AP75")))
