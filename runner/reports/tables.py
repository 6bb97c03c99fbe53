"""Lays out a comparison as tables of text, which the terminal, the report and LaTeX share."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.reports.ablation import Ablation, ablation_of
from runner.reports.arms import Arm
from runner.reports.block import Block
from runner.reports.rows import ArmRow, Score
from runner.reports.runs import LR_KEYS
from runner.reports.scores import Measure
from runner.reports.timing import emulator, was_evaluated_on_the_way
from runner.status import Status

Cell = tuple[str, Any]  # its text, and the value that it sorts by
EMPTY: Cell = ("-", None)


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[Cell]]
    keys: int  # how many of the first columns name the row
    notes: list[str] = field(default_factory=list)
    colours: list[int] = field(default_factory=list)  # of each row, if the rows are arms

    @property
    def texts(self) -> list[list[str]]:
        return [[text for text, _ in row] for row in self.rows]


def tables_of(block: Block, most_arms: int | None = None) -> list[Table]:
    arms = block.arms[:most_arms]
    rows, ablation = [ArmRow(block, arm) for arm in arms], ablation_of(block)
    if not rows:
        return []
    tables = [_scores(block, arms, rows), _tested(block, arms, rows), _costs(block, arms, rows)]
    if ablation:
        tables += [_grid(block.measure, ablation), _effects(block, ablation)]
    return [replace(table, name=table.name + block.suffix) for table in tables if len(table.header) > table.keys]


def by_arm(
    name: str,
    title: str,
    arms: Sequence[Arm],
    columns: Iterable[tuple[str, list[Cell]]],
    notes: Sequence[str] = (),
    keep_empty: bool = False,
) -> Table:
    """Returns a table with a row for each arm. Unless `keep_empty`, it lacks the columns that have no values.

    A row starts with a column for each key that varies. It starts with the arm's label instead if no key varies, more
    than three do, or an arm has a name of its own.
    """
    keys = list(arms[0].parts) if 0 < len(arms[0].parts) <= 3 else []
    if any(arm.name for arm in arms):
        only = keys[0] if len(keys) == 1 else None
        names = {"arm": [arm.name or (arm.parts[only] if only else arm.label) for arm in arms]}
    else:
        names = {key: [arm.parts[key] for arm in arms] for key in keys} or {"arm": [arm.label for arm in arms]}
    every: list[tuple[str, list[Cell]]] = [(head, [(text, text) for text in texts]) for head, texts in names.items()]
    every += [(head, cells) for head, cells in columns if keep_empty or any(value is not None for _, value in cells)]
    rows = [list(row) for row in zip(*(cells for _, cells in every), strict=True)]
    colours = [arm.colour for arm in arms]
    return Table(name, title, [head for head, _ in every], rows, len(names), list(filter(None, notes)), colours)


def score_cell(measure: Measure, value: float | None, sign: str = "") -> Cell:
    """Returns the cell of a score. A fraction is shown in percent, so that a difference is in points."""
    if value is None:
        return EMPTY
    return format(100 * value, f"{sign}z.2f") if measure.is_fraction else format(value, f"{sign}z{measure.spec}"), value


def _range(measure: Measure, interval: tuple[float, float] | None, sign: str = "+") -> Cell:
    return (" to ".join(score_cell(measure, end, sign)[0] for end in interval), interval[0]) if interval else EMPTY


def _number(value: float | None, spec: str) -> Cell:
    return (format(value, spec), value) if value else EMPTY


def _seconds(row: ArmRow, value: float | None, suffix: str = "") -> Cell:
    """Returns the cell of a time. A star marks that of an arm whose 16-bit arithmetic was emulated."""
    return (f"{value:,.{1 if value >= 1 else 2}f}{'*' if row.emulated else ''}{suffix}", value) if value else EMPTY


def _differences(block: Block, arms: Sequence[Arm], scores: Sequence[Score]) -> dict[str, list[Cell]]:
    measure = block.measure
    gaps = [None if arm is block.reference else one.difference for arm, one in zip(arms, scores, strict=True)]
    return {
        "difference": [score_cell(measure, gap, "+") for gap in gaps],
        "95% interval": [_range(measure, score.difference_interval) for score in scores],
    }


def _scores(block: Block, arms: Sequence[Arm], rows: list[ArmRow]) -> Table:
    measure = block.measure
    columns = {
        "n": [(str(row.n), row.n) for row in rows],
        "mean": [score_cell(measure, row.mean) for row in rows],
        "sd": [score_cell(measure, row.sd) for row in rows],
        **_differences(block, arms, rows),
        "diverged": [_number(row.diverged, "d") for row in rows],
    }
    if len({row.steps for row in rows if row.steps}) > 1:
        columns["steps"] = [_number(row.steps, ",") for row in rows]
    if len(arms) == 1:
        columns["95% interval"] = [_range(measure, rows[0].interval, "")]
    steps = measure.steps_of([run for arm in arms for run in arm.finished])
    where = f" at the {steps} step" if steps and measure.split == "val" else ""
    unit = ", in %" if measure.is_fraction else ""
    source = f"; differences from {block.reference.label}" if len(arms) > 1 else ""
    averaged = [arm.label for arm in arms if measure.prefers_average(arm.runs)]
    notes = [f"Scored with the EMA weights: {', '.join(averaged)}." if averaged else ""]
    return by_arm("arms", f"{measure.metric}{where}{unit}{source}", arms, columns.items(), notes)


def _tested(block: Block, arms: Sequence[Arm], rows: list[ArmRow]) -> Table:
    tests = [row.test for row in rows]
    columns = {"mean": [score_cell(block.measure, test.mean) for test in tests]}
    columns |= _differences(block, arms, tests)
    return by_arm("test", "The test split, from each run's best checkpoint. It never chooses", arms, columns.items())


def _costs(block: Block, arms: Sequence[Arm], rows: list[ArmRow]) -> Table:
    tuned = [_tuned_values(arm) for arm in arms]
    columns = {key: [_number(own.get(key), ".3g") for own in tuned] for own in tuned for key in own}
    columns["train (s)"] = [_seconds(row, row.train_seconds) for row in rows]
    notes = [_trial_counts(block)]
    # Several budgets give a speed-up instead, and a run's only evaluation does not show when it got there.
    has_curves = not block.budget and any(was_evaluated_on_the_way(run, block.measure) for run in block.finished)
    if has_curves and len(block.scored) > 1 and any(row.reach and row.reach.seconds for row in rows):
        columns["to reach (s)"] = [
            _seconds(row, row.reach.seconds, f" ({row.reach.runs}/{len(arm.scored)})") if row.reach else EMPTY
            for arm, row in zip(arms, rows, strict=True)
        ]
        target, _ = score_cell(block.measure, block.reference.sample.mean)
        notes.append(f"To reach: until a first evaluation at {target}, among the runs that got there.")
    columns["skipped"] = [_number(row.skipped_steps, ".3g") for row in rows]
    notes.append(emulation_note(arms))
    title = f"{'Tuned values, and median' if any(tuned) else 'Median'} times without evaluation"
    return by_arm("costs", title, arms, columns.items(), notes)


def emulation_note(arms: Sequence[Arm]) -> str:
    if not (name := emulator(*arms)):
        return ""
    other = "a GPU's" if name == "CPU" else "a newer one's"
    return f"* This {name} emulates 16-bit arithmetic, so these times say nothing of {other}."


def _tuned_values(arm: Arm) -> dict[str, float]:
    """Returns the values that tuning chose for the arm, with the lr itself in place of lr_scale."""
    if not arm.trials or not arm.runs:
        return {}
    run = arm.runs[0]
    keys = [key for key in run.sweep.untuned if key not in LR_KEYS]
    return ({"lr": arm.lr} if arm.lr else {}) | {key.rpartition(".")[2]: run.settings[key] for key in keys}


def _trial_counts(block: Block) -> str:
    trials = [run for run in block.runs if run.is_trial]
    counts = (f"{count} {status}" for status in Status if (count := sum(t.status == status for t in trials)))
    return f"{len(trials)} tuning trials: {', '.join(counts)}." if trials else ""


def _grid(measure: Measure, ablation: Ablation) -> Table:
    *keys, across = ablation.levels
    rows = [
        [(value, value) for value in place]
        + [score_cell(measure, ablation.cells[*place, value].sample.mean) for value in ablation.levels[across]]
        for place in itertools.product(*(ablation.levels[key] for key in keys))
    ]
    return Table("grid", f"{measure.metric}, with {across} across", [*keys, *ablation.levels[across]], rows, len(keys))


def _effects(block: Block, ablation: Ablation) -> Table:
    measure = block.measure
    rows = [
        [(text, text) for text in (effect.key, effect.reference, effect.value)]
        + [score_cell(measure, effect.estimate.value, "+"), _range(measure, block.gap_interval(effect.estimate))]
        for effect in ablation.effects
    ]
    header = ["key", "from", "to", "effect", "95% interval"]
    return Table("effects", "Main effects, averaged over the other keys", header, rows, 3, ablation.interactions)
