"""Lays out a comparison as tables of text, which the terminal, the report and LaTeX share."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.reports.ablation import Ablation, ablation_of
from runner.reports.arms import Arm
from runner.reports.comparison import Comparison
from runner.reports.rows import ArmRow, Score
from runner.reports.runs import LR_KEYS
from runner.reports.scores import Measure
from runner.reports.timing import emulator
from runner.status import Status

Cell = tuple[str, Any]  # its text, and the value that it sorts by
_EMPTY: Cell = ("-", None)


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]
    keys: int  # how many of the first columns name the row
    notes: list[str] = field(default_factory=list)

    @property
    def texts(self) -> list[list[str]]:
        return [[text for text, _ in row] for row in self.rows]


def tables_of(comparison: Comparison, most_arms: int | None = None) -> list[Table]:
    arms = comparison.arms[:most_arms]
    rows, ablation = [ArmRow(comparison, arm) for arm in arms], ablation_of(comparison)
    if not rows:
        return []
    tables = [_scores(comparison, arms, rows), _tested(comparison, arms, rows), _costs(comparison, arms, rows)]
    if ablation:
        tables += [_grid(comparison.measure, ablation), _effects(comparison, ablation)]
    return [table for table in tables if len(table.header) > table.keys]


def _by_arm(
    name: str, title: str, arms: Sequence[Arm], columns: dict[str, list[Cell]], notes: Sequence[str] = ()
) -> Table:
    """Returns a table with a row for each arm, without the columns that have no values.

    A row starts with a column for each key that varies. If none varies, or more than three do, it starts with the arm's
    label.
    """
    keys = list(arms[0].parts) if 0 < len(arms[0].parts) <= 3 else []
    names = {key: [arm.parts[key] for arm in arms] for key in keys} or {"arm": [arm.label for arm in arms]}
    every = [(head, [(text, text) for text in texts]) for head, texts in names.items()]
    every += [(head, cells) for head, cells in columns.items() if any(value is not None for _, value in cells)]
    rows = [list(row) for row in zip(*(cells for _, cells in every), strict=True)]
    return Table(name, title, [head for head, _ in every], rows, len(names), list(filter(None, notes)))


def _score(measure: Measure, value: float | None, sign: str = "") -> Cell:
    """Returns the cell of a score. A fraction is shown in percent, so that a difference is in points."""
    if value is None:
        return _EMPTY
    return format(100 * value, f"{sign}z.2f") if measure.is_fraction else format(value, f"{sign}.4g"), value


def _range(measure: Measure, interval: tuple[float, float] | None, sign: str = "+") -> Cell:
    return (" to ".join(_score(measure, end, sign)[0] for end in interval), interval[0]) if interval else _EMPTY


def _number(value: float | None, spec: str) -> Cell:
    return (format(value, spec), value) if value else _EMPTY


def _seconds(row: ArmRow, value: float | None, suffix: str = "") -> Cell:
    """Returns the cell of a time. A star marks that of an arm whose 16-bit arithmetic was emulated."""
    return (f"{value:,.{1 if value >= 1 else 2}f}{'*' if row.emulated else ''}{suffix}", value) if value else _EMPTY


def _differences(comparison: Comparison, arms: Sequence[Arm], scores: Sequence[Score]) -> dict[str, list[Cell]]:
    measure = comparison.measure
    gaps = [None if arm is comparison.reference else one.difference for arm, one in zip(arms, scores, strict=True)]
    return {
        "difference": [_score(measure, gap, "+") for gap in gaps],
        "95% interval": [_range(measure, score.difference_interval) for score in scores],
    }


def _scores(comparison: Comparison, arms: Sequence[Arm], rows: list[ArmRow]) -> Table:
    measure = comparison.measure
    columns = {
        "n": [(str(row.n), row.n) for row in rows],
        "mean": [_score(measure, row.mean) for row in rows],
        "sd": [_score(measure, row.sd) for row in rows],
        **_differences(comparison, arms, rows),
        "diverged": [_number(row.diverged, "d") for row in rows],
    }
    if len(arms) == 1:
        columns["95% interval"] = [_range(measure, rows[0].interval, "")]
    steps = measure.steps_of([run for arm in arms for run in arm.finished])
    where = f" at the {steps} step" if steps and measure.split == "val" else ""
    unit = ", in %" if measure.is_fraction else ""
    source = f"; differences from {comparison.reference.label}" if len(arms) > 1 else ""
    averaged = [arm.label for arm in arms if measure.prefers_average(arm.runs)]
    notes = [f"Scored with the EMA weights: {', '.join(averaged)}." if averaged else ""]
    return _by_arm("arms", f"{measure.metric}{where}{unit}{source}", arms, columns, notes)


def _tested(comparison: Comparison, arms: Sequence[Arm], rows: list[ArmRow]) -> Table:
    tests = [row.test for row in rows]
    columns = {"mean": [_score(comparison.measure, test.mean) for test in tests]}
    columns |= _differences(comparison, arms, tests)
    return _by_arm("test", "The test split, from each run's best checkpoint. It never chooses", arms, columns)


def _costs(comparison: Comparison, arms: Sequence[Arm], rows: list[ArmRow]) -> Table:
    tuned = [_tuned_values(arm) for arm in arms]
    columns = {key: [_number(own.get(key), ".3g") for own in tuned] for own in tuned for key in own}
    columns["train (s)"] = [_seconds(row, row.train_seconds) for row in rows]
    notes = [_trial_counts(comparison)]
    if len(comparison.scored) > 1 and any(row.reach and row.reach.seconds for row in rows):
        columns["to reach (s)"] = [
            _seconds(row, row.reach.seconds, f" ({row.reach.runs}/{row.n})") if row.reach else _EMPTY for row in rows
        ]
        target, _ = _score(comparison.measure, comparison.reference.sample.mean)
        notes.append(f"To reach: until a first evaluation at {target}, among the runs that got there.")
    columns["skipped"] = [_number(row.skipped_steps, ".3g") for row in rows]
    if name := emulator(*arms):
        other = "a GPU's" if name == "CPU" else "a newer one's"
        notes.append(f"* This {name} emulates 16-bit arithmetic, so these times say nothing of {other}.")
    title = f"{'Tuned values, and median' if any(tuned) else 'Median'} times without evaluation"
    return _by_arm("costs", title, arms, columns, notes)


def _tuned_values(arm: Arm) -> dict[str, float]:
    """Returns the values that tuning chose for the arm, with the lr itself in place of lr_scale."""
    if not arm.trials or not arm.runs:
        return {}
    run = arm.runs[0]
    keys = [key for key in run.sweep.untuned if key not in LR_KEYS]
    return ({"lr": arm.lr} if arm.lr else {}) | {key.rpartition(".")[2]: run.settings[key] for key in keys}


def _trial_counts(comparison: Comparison) -> str:
    trials = [run for run in comparison.runs if run.is_trial]
    counts = (f"{count} {status}" for status in Status if (count := sum(t.status == status for t in trials)))
    return f"{len(trials)} tuning trials: {', '.join(counts)}." if trials else ""


def _grid(measure: Measure, ablation: Ablation) -> Table:
    *keys, across = ablation.levels
    rows = [
        [(value, value) for value in place]
        + [_score(measure, ablation.cells[*place, value].sample.mean) for value in ablation.levels[across]]
        for place in itertools.product(*(ablation.levels[key] for key in keys))
    ]
    return Table("grid", f"{measure.metric}, with {across} across", [*keys, *ablation.levels[across]], rows, len(keys))


def _effects(comparison: Comparison, ablation: Ablation) -> Table:
    measure = comparison.measure
    rows = [
        [(text, text) for text in (effect.key, effect.reference, effect.value)]
        + [_score(measure, effect.estimate.value, "+"), _range(measure, comparison.gap_interval(effect.estimate))]
        for effect in ablation.effects
    ]
    header = ["key", "from", "to", "effect", "95% interval"]
    return Table("effects", "Main effects, averaged over the other keys", header, rows, 3, ablation.interactions)
