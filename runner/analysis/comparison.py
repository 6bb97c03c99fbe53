"""From runs to a verdict that the data supports."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from runner.analysis import statistics
from runner.analysis.runs import Record, describe_arms, varying_keys
from runner.config.changes import RESOLVED
from runner.config.tree import get
from runner.errors import UserError, nearest, some
from runner.metrics import is_finite, natural_mode

_BUDGET_KEYS = ("trainer.epochs", "trainer.max_steps", "trainer.steps_per_epoch", "data.batch_size", "monitor.patience")


@dataclass
class Arm:
    label: str
    records: list[Record] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)  # by seed
    p: float | None = None  # against the best arm, after Holm's correction
    paired: bool = True
    seeds_needed: int | None = None
    resolution: float = 0.0  # the step in which its scores move

    @property
    def mean(self) -> float | None:
        return float(np.mean(list(self.scores.values()))) if self.scores else None

    @property
    def interval(self) -> tuple[float, float] | None:
        return statistics.interval(list(self.scores.values()), self.resolution)

    def count(self, *statuses: str) -> int:
        return sum(record.status in statuses for record in self.records)

    def typical(self, key: str) -> float | None:
        """The mean of a summary's entry over the finished runs."""
        values = [get(record.summary, key) for record in self.records if record.status == "finished"]
        finite = [value for value in values if is_finite(value)]
        return float(np.mean(finite)) if finite else None


@dataclass
class Comparison:
    metric: str
    mode: str
    arms: list[Arm]  # the best first
    records: list[Record]
    trials: dict[str, dict[float, float | None]]  # each arm's score by lr; None where it diverged
    warnings: list[str]
    winner: str | None = None
    verdict: str = ""


def score_of(record: Record, metric: str) -> float | None:
    """A validation metric is taken at the best step, and any other at the end."""
    best = record.summary.get("best") or {}
    value: Any = record.summary.get("metrics", {}).get(metric)
    if metric in (best.get("metric"), "val/best"):
        value = best.get("value")
    elif metric in best.get("metrics", {}):
        chosen = metric.replace("val/", "val_ema/", 1) if best.get("selected") == "ema" else metric
        value = best["metrics"].get(chosen)
    return value if is_finite(value) else None


def compare_runs(
    records: list[Record], by: Sequence[str] = (), metric: str | None = None, mode: str | None = None
) -> Comparison:
    started = [record for record in records if record.settings]
    metric, mode = _metric_and_mode(started, metric, mode)
    deciding = [record for record in started if record.role != "trial"]
    trials = [record for record in started if record.role == "trial"]
    # A tuned lr belongs to its arm, and is no reason for another.
    tuned = ["lr_scale"] if all(record.role == "final" for record in deciding) else []
    usable = [record for record in deciding if record.status != "failed" or "data" in record.meta]
    arms: dict[str, Arm] = {}
    for record, label in zip(
        deciding, describe_arms([_with_resolved(one, usable) for one in deciding], by, tuned), strict=True
    ):
        arms.setdefault(label, Arm(label)).records.append(record)

    curves: dict[str, dict[float, float | None]] = {}
    warnings = _fill_scores(list(arms.values()), metric, mode)
    for arm in arms.values():
        arm.resolution = _resolution(arm.records, metric)
    for record, label in zip(
        trials or deciding, describe_arms(trials or deciding, by, ["lr_scale", "optimizer.lr"]), strict=True
    ):
        if record.status in ("finished", "diverged") and is_finite(lr := record.settings.get("optimizer.lr")):
            score = score_of(record, metric) if record.status == "finished" else None
            curves.setdefault(label, {}).setdefault(lr * record.settings["lr_scale"], []).append(score)  # type: ignore
    curves = {
        label: {lr: None if None in scores else float(np.mean(scores)) for lr, scores in sorted(curve.items())}  # type: ignore
        for label, curve in curves.items()
        if len(curve) > 1
    }
    sign = 1 if mode == "max" else -1
    ranked = sorted(arms.values(), key=lambda arm: (arm.mean is None, -sign * (arm.mean or 0), arm.label))
    warnings += _cautions(ranked, usable, by, metric) + (_edge_warnings(curves, sign) if trials else [])
    comparison = Comparison(metric, mode, ranked, records, curves, warnings)
    _judge(comparison)
    return comparison


def _with_resolved(record: Record, usable: list[Record]) -> Record:
    """A job that failed in set-up never resolved its open settings, which must not make it an arm of its own."""
    if not usable or "data" in record.meta or record.status != "failed":
        return record
    still_open = [key for key, value in RESOLVED.items() if record.settings.get(key, "") is value]
    return replace(record, settings=record.settings | {key: usable[0].settings.get(key) for key in still_open})


def _metric_and_mode(records: list[Record], metric: str | None, mode: str | None) -> tuple[str, str]:
    monitored = {
        (r.settings["monitor.metric"], r.settings.get("monitor.mode"))
        for r in records
        if r.settings.get("monitor.metric")
    }
    if metric is None and len({name for name, _ in monitored}) > 1:
        raise UserError(
            f"The runs monitor different metrics ({some(sorted({name for name, _ in monitored}))}). Choose one with "
            "--metric."
        )
    metric = metric or next((name for name, _ in monitored), "val/best")
    finished = [record for record in records if record.status == "finished"]
    if finished and all(score_of(record, metric) is None for record in finished):
        known = sorted({name for record in finished for name in record.summary["metrics"]})
        raise UserError(f"No run has the metric {metric}.{nearest(metric, known)} They have: {some(known, 20)}.")
    modes = {own for name, own in monitored if metric in (name, "val/best") and own}
    if mode is None and len(modes) > 1:
        raise UserError(f"The runs disagree on whether {metric} is better high or low. Choose with --mode.")
    return metric, mode or (modes.pop() if modes else natural_mode(metric))


def _fill_scores(arms: list[Arm], metric: str, mode: str) -> list[str]:
    """A diverged run scores as badly as can be: 0 for a share, otherwise beyond the worst finished run."""
    seen = [s for arm in arms for r in arm.records if r.status == "finished" and (s := score_of(r, metric)) is not None]
    if mode == "max" and all(0 <= score <= 1 for score in seen):
        worst = 0.0
    else:
        margin = max(max(seen) - min(seen), *map(abs, seen)) or 1.0 if seen else 0.0
        worst = min(seen, default=0) - margin if mode == "max" else max(seen, default=0) + margin
    warnings = []
    for arm in arms:
        by_seed: dict[int, list[float]] = {}
        for record in arm.records:
            score = (
                worst
                if record.status == "diverged"
                else score_of(record, metric)
                if record.status == "finished"
                else None
            )
            if score is not None:
                by_seed.setdefault(record.seed, []).append(score)
            elif record.status == "finished":
                warnings.append(f"{record.path.name} has no {metric}, and is left out.")
        arm.scores = {seed: float(np.mean(scores)) for seed, scores in sorted(by_seed.items())}
        if any(len(scores) > 1 for scores in by_seed.values()):
            warnings.append(f"{arm.label} has several runs with one seed. They are averaged and count as one.")
        if diverged := arm.count("diverged"):
            warnings.append(f"{arm.label} diverged in {diverged} run(s), each scored as {worst:.4g}.")
    return warnings


def _cautions(arms: list[Arm], records: list[Record], by: Sequence[str], metric: str) -> list[str]:
    warnings = []
    facts = {"data": "data.fingerprint", "code": "code", "torch version": "versions.torch"}
    for name, key in facts.items() if len(arms) > 1 else ():
        if len({str(get(record.meta, key)) for record in records if get(record.meta, key)}) > 1:
            warnings.append(f"The {name} differs between these runs, so a difference may not come from their settings.")
    varying = varying_keys(records)
    budgets = [key for key in _BUDGET_KEYS if key in varying]
    steps = {
        record.summary["step"]
        for record in records
        if record.status == "finished" and not record.settings.get("monitor.patience")
    }
    if len(arms) > 1 and (budgets or len(steps) > 1):
        warnings.append(
            f"The training budget differs between arms ({', '.join(budgets) or f'{min(steps)} to {max(steps)} steps'})."
        )
    if by and any(len(set(describe_arms(arm.records))) > 1 for arm in arms):
        warnings.append(f"Within an arm of --by {','.join(by)} other settings vary too, and are averaged over.")
    if any(record.meta.get("changes") for record in records):
        changed = [
            r.path.name
            for r in records
            if any(c["key"] in r.settings and not c["key"].startswith("data.root") for c in r.meta.get("changes", []))
        ]
        warnings += [f"Settings were changed in mid-run in {some(changed)}."] if changed else []
    if metric.startswith("test/"):
        warnings.append("Choosing between arms by a test metric uses up the test split.")
    return warnings


def _edge_warnings(curves: dict[str, dict[float, float | None]], sign: int) -> list[str]:
    warnings = []
    for label, curve in curves.items():
        scores = {lr: sign * score for lr, score in curve.items() if score is not None}
        if not scores:
            warnings.append(f"{label} diverged at every lr that was tried. Lower lr_scale.")
        elif (best := best_lr(scores)) in (min(curve), max(curve)):
            warnings.append(
                f"{label}: the best lr ({best:.3g}) is at the edge of its range, so a better one may lie beyond. "
                "Widen tune.lr_factors."
            )
    return warnings


def best_lr(scores: dict[float, float]) -> float:
    """The key of the highest score. Of equals it takes the middle one, the furthest from trouble."""
    top = sorted(lr for lr, score in scores.items() if score == max(scores.values()))
    return top[(len(top) - 1) // 2]


def _despite_divergence(p: float | None, best: Arm, arm: Arm, mode: str, resolution: float) -> float | None:
    """The very low score of a diverged run widens the spread, and so would shield its arm from losing.

    The arm also loses if it would with those runs scored like its worst finished one, which flatters it.
    The smaller of the two p is doubled, because there were two chances.
    """
    diverged = {record.seed for record in arm.records if record.status == "diverged"}
    sign = 1 if mode == "max" else -1
    finished = {seed: sign * score for seed, score in arm.scores.items() if seed not in diverged}
    if p is None or not diverged or not finished:
        return p
    shared = [seed for seed in best.scores if seed in arm.scores]
    differences = [sign * best.scores[seed] - finished.get(seed, min(finished.values())) for seed in shared]
    flattered = statistics.paired_p(differences, resolution) if np.mean(differences) > 0 else None
    return min(1.0, 2 * min(p, 1.0 if flattered is None else flattered))


def _resolution(records: list[Record], metric: str) -> float:
    """An accuracy moves in steps of one image."""
    split = metric.partition("/")[0].removesuffix("_ema")
    sizes = [size for record in records if (size := get(record.meta, f"data.images.{split}"))]
    return 1 / min(sizes) if sizes and metric.endswith(("top1", "top5")) else 0.0


def _judge(comparison: Comparison) -> None:
    scored = [arm for arm in comparison.arms if arm.scores]
    if len(scored) < 2:
        comparison.verdict = (
            f"No verdict: {'only one arm has' if scored else 'no arm has'} a score, so there is nothing to compare."
        )
        return
    best, *others = scored
    resolution = max(arm.resolution for arm in scored)
    raw = []
    for arm in others:
        differences = [best.scores[seed] - arm.scores[seed] for seed in best.scores if seed in arm.scores]
        arm.paired = len(differences) >= 2
        if arm.paired:
            # The shared seeds must point the same way as the means, or they prove the opposite.
            agrees = np.mean(differences) * ((best.mean or 0) - (arm.mean or 0)) > 0
            p = statistics.paired_p(differences, resolution) if agrees else 1.0
            raw.append(_despite_divergence(p, best, arm, comparison.mode, resolution))
            arm.seeds_needed = statistics.seeds_needed(differences, len(others), resolution)
        else:
            raw.append(statistics.unpaired_p(list(best.scores.values()), list(arm.scores.values()), resolution))
    for arm, p, adjusted in zip(others, raw, statistics.holm([1.0 if p is None else p for p in raw]), strict=True):
        arm.p = None if p is None else adjusted
    if unpaired := [arm.label for arm in others if arm.p is not None and not arm.paired]:
        comparison.warnings.append(
            f"{some(unpaired)} share(s) under two seeds with the best arm, so Welch's unpaired test is used."
        )

    level = [arm for arm in others if arm.p is None or arm.p >= statistics.ALPHA]
    missing = Counter(
        r.status for r in comparison.records if r.status not in ("finished", "diverged") and r.role != "trial"
    )
    gaps = ", ".join(f"{count} {status}" for status, count in missing.items())
    if any(arm.p is None for arm in level):
        verdict = f"{best.label} leads, but the arms are not distinguishable: one seed says nothing about the noise."
        verdict += " Run about five seeds, as with seed=0,1,2,3,4."
    elif level:
        needs = [arm.seeds_needed for arm in level if arm.paired]
        outlook = "More seeds, the same for every arm, would tell."
        if needs and None not in needs:
            outlook = (
                f"About {max(filter(None, needs))} seeds would tell, if the differences are as large as they look."
            )
        elif needs:
            outlook = f"Even {statistics.MOST_SEEDS} seeds would probably not tell the closest apart."
        behind = [arm.label for arm in others if arm not in level]
        verdict = f"{best.label} leads, but is not distinguishable from {some([arm.label for arm in level])}. {outlook}"
        verdict += f" It does beat {some(behind)}." if behind else ""
    elif len(scored) < len(comparison.arms) or any(
        not record.settings and record.role != "trial" for record in comparison.records
    ):
        verdict = f"No winner yet: {best.label} beats every arm that has a score, but not all have run."
    else:
        comparison.winner = best.label
        largest = max(arm.p or 0 for arm in others)
        verdict = f"{best.label} wins: it beats every other arm (p at most {largest:.2g}, after Holm's correction)."
    comparison.verdict = verdict + (f" Runs without a score: {gaps}." if gaps else "")
