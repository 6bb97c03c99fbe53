"""Names the files that `eval` writes, so that a listing can tell them from data."""

from enum import StrEnum


class EvalFile(StrEnum):
    PAGE = "report.html"
    PREDICTIONS = "predictions.csv"
    PER_CLASS = "per_class.csv"
    CONFUSION = "confusion.png"
    RESULTS = "results.json"
    THRESHOLDS = "thresholds.csv"
