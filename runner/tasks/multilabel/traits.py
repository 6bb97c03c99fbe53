"""Describes a multi-label model's metrics to the reports."""

from collections.abc import Collection

from runner.tasks.traits import MetricTraits


def traits_of(metric: str, metrics: Collection[str]) -> MetricTraits | None:
    if "mAP" not in metrics or not metric.endswith("_f1"):
        return None
    caution = "Validation F1 is too high, since its thresholds are chosen on the same images. val/mAP needs none."
    return MetricTraits(averages_classes="macro" in metric, validation_caution=caution)
