"""What a reader should know about the runs behind a verdict. An ordinary sweep has nothing of the kind.

None of these makes the verdict wrong. What would is refused, or is taken into account by the decision itself.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from runner.config.changes import DATA_PATHS
from runner.config.tree import under
from runner.errors import some
from runner.metrics import of_split
from runner.reports.arms import label_of
from runner.reports.block import Block
from runner.reports.columns import parts_of
from runner.reports.comparison import Comparison
from runner.reports.runs import RunResult
from runner.reports.scores import MORE_CHANCES
from runner.reports.shared_set import chosen_on_the_set
from runner.status import Status
from runner.tasks.traits import traits_of


def cautions_of(comparison: Comparison) -> list[str]:
    return comparison.gathered(_of_block)


def _of_block(block: Block) -> list[str]:
    runs = [run for arm in block.arms for run in arm.runs if not run.failed_to_start]
    return [*_of_arms(block), *_of_pooling(block), *_of_making(runs), *_of_score(block, runs)]


def _of_arms(block: Block) -> Iterator[str]:
    measure = block.measure
    for arm in block.arms:
        for run in arm.finished:
            if measure.of(run) is None and not measure.has_diverged(run):
                yield f"{run.path.name} has no {measure.metric}, and is left out."
        if diverged := sum(map(measure.has_diverged, arm.runs)):
            yield f"{arm.label} diverged in {diverged} run(s), each scored as {measure.worst:.4g}."
        if arm.trials and all(trial.status == Status.DIVERGED for trial in arm.trials):
            yield f"{arm.label} diverged at every lr that was tried. Lower lr_scale."
        elif key := arm.range_to_widen:
            yield f"{arm.label}: the best lr ({arm.lr:.3g}) was not bracketed by the trials. Widen {key}."


def _of_pooling(block: Block) -> Iterator[str]:
    """Yields which runs were averaged or left out to give each seed one score."""
    averaged: dict[str, None] = {}
    for arm in block.arms:
        variants = parts_of(arm.finished) if block.by else [{}] * len(arm.finished)
        averaged |= dict.fromkeys(name for parts in variants for name in parts)
        repeats = Counter(
            (run.seed, run.fold, label_of(parts)) for run, parts in zip(arm.finished, variants, strict=True)
        )
        if max(repeats.values(), default=1) > 1:
            yield f"{arm.label} has several runs with one seed. They are averaged and count as one."
        scored = [run for run in arm.finished if block.measure.of(run) is not None]
        if incomplete := {run.seed for run in scored} - set(arm.sample.scores):
            what = "folds" if any(run.fold is not None for run in scored) else "runs"
            yield f"{arm.label} lacks some {what} of the seed(s) {some(sorted(incomplete))}, which are left out."
    if averaged:
        yield f"Each arm of --by is the average over {some(list(averaged))}. --across would keep them apart."
    if block.by and block.finished:
        unnamed = [name for name in parts_of(block.finished)[0] if name not in averaged and not under(name, *block.by)]
        if unnamed:
            yield f"The arms of --by also differ in {some(unnamed)}."


def _of_making(runs: list[RunResult]) -> Iterator[str]:
    """Yields how the runs were made otherwise than their settings say."""
    facts = {
        "code": _differ(pair for run in runs for pair in run.meta.code.items()),
        "runner's version": _differ(("runner", run.meta.runner_code) for run in runs),
        "torch version": _differ(("torch", run.meta.versions.get("torch")) for run in runs),
    }
    for name, applies in facts.items():
        if applies:
            yield f"The {name} differs between these runs."
    if len(splits := sorted({run.auto_accumulate for run in runs if run.auto_accumulate})) > 1:
        yield (
            f"trainer.accumulate=auto chose {splits[0]} for some runs and {splits[-1]} for others, which changes "
            f"BatchNorm's batches and the random draws. trainer.accumulate={splits[-1]} gives all the same."
        )
    if changed := [run.path.name for run in runs if _was_changed(run)]:
        yield f"Settings were changed in mid-run in {some(changed)}."
    if any(run.sweep.rounds and run.sweep.rounds.changed for run in runs):
        yield "The seeds or the margin changed after the sweep began, so the verdict's error rates may not hold."


def _differ(pairs: Iterable[tuple[object, str | None]]) -> bool:
    """Returns whether any name has two known values among these pairs of a name and a value."""
    known = {(name, value) for name, value in pairs if value}
    return len(known) > len(dict(known))


def _was_changed(run: RunResult) -> bool:
    """Returns whether a setting was changed in mid-run. A new path does not count, nor does a fork's own change."""
    places = [*DATA_PATHS, *(key for sources in run.ingredients.accepted for key in sources.weights)]
    changes = [change for change in run.meta.changes if not run.meta.origin or change.step != run.meta.origin.step]
    return any(change.key in run.settings and change.key not in places for change in changes)


def _of_score(block: Block, runs: list[RunResult]) -> Iterator[str]:
    """Yields what follows from a score that the user chose."""
    measure = block.measure
    if measure.split == "test":
        yield "Choosing between arms by a test metric uses up the test split."
    if measure.split != "val":
        return
    yield from chosen_on_the_set(block)
    counts = [measure.chances(arm.finished) for arm in block.arms if arm.finished and not block.shared_set]
    if measure.is_chosen_best and counts and max(counts) > MORE_CHANCES * min(counts):
        yield (
            f"The arms were evaluated from {min(counts):.0f} to {max(counts):.0f} times, and the best of more "
            "evaluations is higher by chance. `compare --at last` is free of that."
        )
    traits = traits_of(measure.name, {name for run in runs for name in of_split(run.summary.metrics, "val")})
    if traits.validation_caution and not all(run.settings.get("task.cross_fit_thresholds") for run in runs):
        yield traits.validation_caution
    if traits.averages_classes and any(run.meta.data and run.meta.data.classes_not_in_fold for run in runs):
        yield "Some folds lack a class, which then weighs less in every arm's score. Fewer folds avoid that."
