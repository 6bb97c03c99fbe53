"""Describes the method behind a comparison, as a paragraph for a paper."""

from collections.abc import Iterator, Sequence

from runner.reports.comparison import Comparison
from runner.status import Status


def method_of(comparison: Comparison) -> str:
    return " ".join(filter(None, _sentences(comparison))) if comparison.finished else ""


def _sentences(comparison: Comparison) -> Iterator[str]:
    arms, runs, measure = comparison.arms, comparison.finished, comparison.measure
    if keys := dict.fromkeys(key for arm in arms for trial in arm.trials for key in trial.sweep.untuned):
        trials = _span([len(arm.trials) for arm in arms])
        yield f"Each arm had {trials} trials to tune {' and '.join(keys)}, on a seed that the comparison does not use."
    # The strategy's own account holds only if all the runs followed one plan.
    if all((run.sweep.method, run.sweep.rounds) == (runs[0].sweep.method, runs[0].sweep.rounds) for run in runs):
        yield runs[0].sweep.method
    seeds, images = _span([len(arm.sample.scores) for arm in comparison.scored]), measure.image_count(runs)
    yield (
        f"Each arm was trained with {seeds} seed(s), and scored by {measure.metric} at the {measure.steps_of(runs)} "
        f"step{f' on {images:,} images' if images else ''}."
    )
    if len(folds := {run.fold for run in runs}) > 1 and "data.fold" not in comparison.by:
        yield f"A seed's score is the mean over {len(folds)} cross-validation folds, weighted by their images."
    yield "Differences are paired by seed where the arms share seeds."
    if comparison.counts_images:
        yield (
            "Their intervals combine a t interval over the seeds with the sampling error of the images, estimated by a "
            "jackknife over fixed groups of images."
        )
    else:
        yield "Their intervals are t intervals over the seeds, and leave out the sampling error of the images."
    yield "An arm wins if its interval against every other arm excludes zero."
    if margin := comparison.rule.margin:
        yield (
            f"Arms are equivalent if two one-sided tests put every difference within {measure.words(margin)}, on at "
            f"least {comparison.rule.equivalence_seeds} seeds."
        )
    if any(arm.count(Status.DIVERGED) for arm in arms):
        yield f"A diverged run counts with a score of {measure.worst:.4g}."
    if any(arm.test for arm in arms):
        yield "The test split was scored once for each run, and chose nothing."


def _span(counts: Sequence[int]) -> str:
    return f"{min(counts)} to {max(counts)}" if len(set(counts)) > 1 else str(counts[0])
