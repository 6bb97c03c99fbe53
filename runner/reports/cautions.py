"""The warnings that a reader must see before trusting a comparison."""

import math
from collections import Counter
from collections.abc import Iterator

from runner.config.changes import DATA_PATHS
from runner.config.tree import get
from runner.errors import some
from runner.reports.arms import arms_of, label_of, varying_keys
from runner.reports.comparison import Comparison
from runner.reports.runs import Record
from runner.reports.tuning import is_at_edge
from runner.stats.rounds import Finding
from runner.status import Status

_BUDGET_KEYS = ("trainer.epochs", "trainer.max_steps", "trainer.steps_per_epoch", "data.batch_size", "monitor.patience")


def cautions_of(comparison: Comparison) -> list[str]:
    records = [r for arm in comparison.arms for r in arm.records if r.status != Status.FAILED or "data" in r.meta]
    conditions = _unequal_conditions(comparison, records) if len(comparison.arms) > 1 else ()
    return [*_arm_cautions(comparison), *conditions, *_method_cautions(comparison, records), *comparison.notes]


def _arm_cautions(c: Comparison) -> Iterator[str]:
    for arm in c.arms:
        for record in arm.finished:
            if c.measure.of(record) is None:
                yield f"{record.path.name} has no {c.measure.metric}, and is left out."
        if max(Counter((record.seed, record.fold) for record in arm.finished).values(), default=1) > 1:
            yield f"{arm.label} has several runs with one seed. They are averaged and count as one."
        if "data.fold" not in c.by and (
            short := {r.seed for r in arm.finished if r.fold is not None} - set(arm.sample.scores)
        ):
            yield f"{arm.label} lacks some folds of the seed(s) {some(sorted(short))}, which are left out."
        if diverged := arm.count(Status.DIVERGED):
            yield f"{arm.label} diverged in {diverged} run(s), each scored as {c.worst:.4g}."
        if arm.trials and all(trial.status == Status.DIVERGED for trial in arm.trials):
            yield f"{arm.label} diverged at every lr that was tried. Lower lr_scale."
        elif is_at_edge(arm):
            key = "tune.space" if c.rule.looks else "tune.lr_factors"
            yield f"{arm.label}: the best lr ({arm.lr:.3g}) was not bracketed by the trials. Widen {key}."
        if c.by and len(set(map(label_of, arms_of(arm.records)))) > 1:
            yield f"Within the arm {arm.label} of --by, other settings vary too, and are averaged over."


def _unequal_conditions(c: Comparison, records: list[Record]) -> Iterator[str]:
    """Yields a warning for each way in which the arms' data, code, budget or number of evaluations differ."""

    def differs(key: str, among: list[Record] = records) -> bool:
        return len({str(value) for record in among if (value := get(record.meta, key))}) > 1

    # A stored run may have only one `code` digest, which covers both the runner and the run's targets. It can be
    # compared only among runs with the same targets.
    by_targets: dict[str, list[Record]] = {}
    for record in records:
        by_targets.setdefault(str([v for k, v in record.settings.items() if k.endswith("_target_")]), []).append(record)
    made_with = [sources for record in records for sources in record.ingredients.accepted[:1]]
    modules = {pair for sources in made_with for pair in sources.code.items()}
    facts = {
        "data": any(
            differs("data.fingerprint", [r for r in records if r.fold == fold]) for fold in {r.fold for r in records}
        ),
        "code": len(modules) > len(dict(modules)) or any(differs("code", among) for among in by_targets.values()),
        "runner's version": differs("runner_code"),
        "torch version": differs("versions.torch"),
    }
    for name, applies in facts.items():
        if applies:
            yield f"The {name} differs between these runs, so a difference may not come from their settings."
    finished = [record for record in records if record.status == Status.FINISHED]
    budgets = [key for key in _BUDGET_KEYS if key in varying_keys(records)]
    steps = {record.summary["step"] for record in finished if not record.settings.get("monitor.patience")}
    if budgets or len(steps) > 1:
        how = ", ".join(budgets) or f"{min(steps)} to {max(steps)} steps"
        yield f"The training budget differs between arms ({how})."
    counts = [sum(map(_evaluations, arm.finished)) / len(arm.finished) for arm in c.arms if arm.finished]
    at_best = c.measure.split == "val" and any(c.measure.step_of(record) == "best" for record in finished)
    if at_best and max(counts) > 1.2 * min(counts):
        yield (
            f"The arms were evaluated from {min(counts):.0f} to {max(counts):.0f} times, and the best of more "
            "evaluations is higher by chance. `compare --at last` is free of that."
        )


def _evaluations(record: Record) -> int:
    """Estimates how many times the run was evaluated, from its number of epochs."""
    return max(
        1, math.ceil(record.summary["metrics"].get("epoch", 1) / record.settings.get("trainer.eval_every_epochs", 1))
    )


def _was_changed(record: Record) -> bool:
    """Returns whether a setting was changed in mid-run. A new path to the data or the weights does not count."""
    places = [*DATA_PATHS, *(key for sources in record.ingredients.accepted for key in sources.weights)]
    return any(one["key"] in record.settings and one["key"] not in places for one in record.meta.get("changes", []))


def _method_cautions(c: Comparison, records: list[Record]) -> Iterator[str]:
    changed = [record.path.name for record in records if _was_changed(record)]
    if changed:
        yield f"Settings were changed in mid-run in {some(changed)}."
    if any(get(record.sweep, "rounds.changed") for record in records):
        yield "The looks or the margin changed after the sweep began, so the verdict's error rates may not hold."
    is_multilabel = any("val/mAP" in record.summary.get("metrics", {}) for record in records)
    if is_multilabel and c.measure.split == "val" and c.measure.metric.endswith("_f1"):
        yield "Validation F1 is too high, since its thresholds are chosen on the same images. val/mAP needs none."
    by_class = "AP" in c.measure.metric or "AR" in c.measure.metric or (is_multilabel and "macro" in c.measure.metric)
    if by_class and c.measure.split == "val" and any(get(r.meta, "data.classes_not_in_fold") for r in records):
        yield "Some folds lack a class, so the mean of their scores counts rare classes too little. Use fewer folds."
    if c.measure.split == "test":
        yield "Choosing between arms by a test metric uses up the test split."
    if c.decision.finding is Finding.EQUIVALENT and c.is_share and c.rule.margin:
        errors = 1 - c.arms[0].sample.mean
        if c.rule.margin > errors / 4:
            yield (
                f"The margin of {c.words(c.rule.margin)} is large beside the leader's {c.words(errors)} of error. "
                "Quote the figure in the verdict, or choose a smaller margin."
            )
