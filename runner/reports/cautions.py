"""The warnings that a reader must see before trusting a comparison."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from runner.config.catalog import keys_with
from runner.config.changes import DATA_PATHS
from runner.config.keys import Trait
from runner.errors import some
from runner.metrics import of_split
from runner.reports.arms import label_of, parts_of, varying_keys
from runner.reports.comparison import Comparison
from runner.reports.runs import RunResult
from runner.status import Status
from runner.tasks.traits import traits_of


def cautions_of(comparison: Comparison) -> list[str]:
    runs = [run for arm in comparison.arms for run in arm.runs if not run.failed_to_start]
    conditions = _unequal_conditions(comparison, runs) if len(comparison.arms) > 1 else ()
    return [*_arm_cautions(comparison), *conditions, *_method_cautions(comparison, runs), *comparison.notes]


def _arm_cautions(comparison: Comparison) -> Iterator[str]:
    for arm in comparison.arms:
        for run in arm.finished:
            if comparison.measure.of(run) is None:
                yield f"{run.path.name} has no {comparison.measure.metric}, and is left out."
        if max(Counter((run.seed, run.fold) for run in arm.finished).values(), default=1) > 1:
            yield f"{arm.label} has several runs with one seed. They are averaged and count as one."
        incomplete = {run.seed for run in arm.finished if run.fold is not None} - set(arm.sample.scores)
        if incomplete and "data.fold" not in comparison.by:
            yield f"{arm.label} lacks some folds of the seed(s) {some(sorted(incomplete))}, which are left out."
        if diverged := arm.count(Status.DIVERGED):
            yield f"{arm.label} diverged in {diverged} run(s), each scored as {comparison.measure.worst:.4g}."
        if arm.trials and all(trial.status == Status.DIVERGED for trial in arm.trials):
            yield f"{arm.label} diverged at every lr that was tried. Lower lr_scale."
        elif key := arm.range_to_widen:
            yield f"{arm.label}: the best lr ({arm.lr:.3g}) was not bracketed by the trials. Widen {key}."
        if comparison.by and len(set(map(label_of, parts_of(arm.runs)))) > 1:
            yield f"Within the arm {arm.label} of --by, other settings vary too, and are averaged over."


def _unequal_conditions(comparison: Comparison, runs: list[RunResult]) -> Iterator[str]:
    """Yields a warning for each way in which the arms' data, code, budget or number of evaluations differ."""
    code = [run.meta.code for run in runs] + [made.code for run in runs for made in run.ingredients.accepted[:1]]
    facts = {
        "data": _differ((run.fold, str(run.fingerprints)) for run in runs if run.fingerprints),
        "code": _differ(pair for digests in code for pair in digests.items()),
        "runner's version": _differ(("runner", run.meta.runner_code) for run in runs),
        "torch version": _differ(("torch", run.meta.versions.get("torch")) for run in runs),
    }
    for name, applies in facts.items():
        if applies:
            yield f"The {name} differs between these runs, so a difference may not come from their settings."
    finished = [run for run in runs if run.status == Status.FINISHED]
    budgets = [key for key in varying_keys(runs) if key in keys_with(Trait.BUDGET)]
    steps = {run.summary.step for run in finished if not run.settings.get("monitor.patience")}
    if budgets or len(steps) > 1:
        how = ", ".join(budgets) or f"{min(steps)} to {max(steps)} steps"
        yield f"The training budget differs between arms ({how})."
    counts = [sum(map(_evaluations, arm.finished)) / len(arm.finished) for arm in comparison.arms if arm.finished]
    at_best = comparison.measure.split == "val" and any(comparison.measure.step_of(run) == "best" for run in finished)
    if at_best and max(counts) > 1.2 * min(counts):
        yield (
            f"The arms were evaluated from {min(counts):.0f} to {max(counts):.0f} times, and the best of more "
            "evaluations is higher by chance. `compare --at last` is free of that."
        )


def _differ(pairs: Iterable[tuple[object, str | None]]) -> bool:
    """Returns whether any name has two known values among these pairs of a name and a value."""
    known = {(name, value) for name, value in pairs if value}
    return len(known) > len(dict(known))


def _evaluations(run: RunResult) -> int:
    """Estimates how many times the run was evaluated, from its number of epochs."""
    epochs = run.summary.metrics.get("epoch", 1)
    return max(1, math.ceil(epochs / run.settings.get("trainer.eval_every_epochs", 1)))


def _was_changed(run: RunResult) -> bool:
    """Returns whether a setting was changed in mid-run. A new path to the data or the weights does not count."""
    places = [*DATA_PATHS, *(key for sources in run.ingredients.accepted for key in sources.weights)]
    return any(change.key in run.settings and change.key not in places for change in run.meta.changes)


def _method_cautions(comparison: Comparison, runs: list[RunResult]) -> Iterator[str]:
    measure = comparison.measure
    if changed := [run.path.name for run in runs if _was_changed(run)]:
        yield f"Settings were changed in mid-run in {some(changed)}."
    if any(run.sweep.rounds and run.sweep.rounds.changed for run in runs):
        yield "The seeds or the margin changed after the sweep began, so the verdict's error rates may not hold."
    metrics = {name for run in runs for name in of_split(run.summary.metrics, "val")}
    traits = traits_of(measure.name, metrics)
    is_cross_fitted = all(run.settings.get("task.cross_fit_thresholds") for run in runs)
    if measure.split == "val" and traits.validation_caution and not is_cross_fitted:
        yield traits.validation_caution
    lacks_a_class = any(run.meta.data and run.meta.data.classes_not_in_fold for run in runs)
    if measure.split == "val" and traits.averages_classes and lacks_a_class:
        yield "Some folds lack a class, so the mean of their scores counts rare classes too little. Use fewer folds."
    if measure.split == "test":
        yield "Choosing between arms by a test metric uses up the test split."
