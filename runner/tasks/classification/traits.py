"""Describes a classifier's metrics to the reports."""

from collections.abc import Collection

from runner.tasks.traits import MetricTraits


def traits_of(metric: str, metrics: Collection[str]) -> MetricTraits | None:
    return MetricTraits(moves_by_one_image=True) if metric.endswith(("top1", "top5")) else None
