"""A comparison as tables of text, which the terminal, the report and LaTeX share."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.reports.ablation import Ablation, ablation_of
from runner.reports.cautions import cautions_of
from runner.reports.comparison import Arm, Comparison
from runner.reports.document import arm_row
from runner.reports.runs import Record
from runner.reports.timing import emulator
from runner.reports.tuning import trial_counts, tuned_values
from runner.reports.verdict import verdict_of
from runner.status import ENDED, Status
from runner.terminal import say, shell_path, show_table

log = logging.getLogger(__name__)

_SHOWN = 30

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


def tables_of(c: Comparison, most_arms: int | None = None) -> list[Table]:
    arms = c.arms[:most_arms]
    rows, ablation = [arm_row(c, arm) for arm in arms], ablation_of(c)
    if not rows:
        return []
    tables = [_scores(c, arms, rows), _tested(c, arms, rows), _costs(c, arms, rows)]
    if ablation:
        tables += [_grid(c, ablation), _effects(c, ablation)]
    return [table for table in tables if len(table.header) > table.keys]


def _by_arm(
    name: str, title: str, arms: Sequence[Arm], columns: dict[str, list[Cell]], notes: Sequence[str] = ()
) -> Table:
    """Returns a table with a row for each arm, without the columns that have no values.

    A row starts with a column for each key that varies. If none varies, or more than three do, it starts with the arm's
    label.
    """
    keys = list(arms[0].parts) if 0 < len(arms[0].parts) <= 3 else []
    names = {key: [(arm.parts[key],) * 2 for arm in arms] for key in keys} or {"arm": [(a.label,) * 2 for a in arms]}
    every = [
        *names.items(),
        *((head, cells) for head, cells in columns.items() if any(v is not None for _, v in cells)),
    ]
    rows = [list(row) for row in zip(*(cells for _, cells in every), strict=True)]
    return Table(name, title, [head for head, _ in every], rows, len(names), list(filter(None, notes)))


def _score(c: Comparison, value: float | None, sign: str = "") -> Cell:
    """Returns the cell of a score. A fraction is shown in percent, so that a difference is in points."""
    if value is None:
        return _EMPTY
    return format(100 * value, f"{sign}z.2f") if c.is_share else format(value, f"{sign}.4g"), value


def _range(c: Comparison, interval: tuple[float, float] | None, sign: str = "+") -> Cell:
    return (" to ".join(_score(c, end, sign)[0] for end in interval), interval[0]) if interval else _EMPTY


def _number(value: float | None, spec: str) -> Cell:
    return (format(value, spec), value) if value else _EMPTY


def _seconds(value: float | None, mark: str) -> Cell:
    return (f"{value:,.{1 if value >= 1 else 2}f}{mark}", value) if value else _EMPTY


def _differences(c: Comparison, arms: Sequence[Arm], rows: Sequence[dict[str, Any]]) -> dict[str, list[Cell]]:
    pairs = zip(arms, rows, strict=True)
    return {
        "difference": [_EMPTY if arm is c.reference else _score(c, row.get("difference"), "+") for arm, row in pairs],
        "95% interval": [_range(c, row.get("difference_interval")) for row in rows],
    }


def _scores(c: Comparison, arms: Sequence[Arm], rows: list[dict[str, Any]]) -> Table:
    columns = {
        "n": [(str(row["n"]), row["n"]) for row in rows],
        "mean": [_score(c, row["mean"]) for row in rows],
        "sd": [_score(c, row["sd"]) for row in rows],
        **_differences(c, arms, rows),
        "diverged": [_number(row["diverged"], "d") for row in rows],
    }
    if len(arms) == 1:
        columns["95% interval"] = [_range(c, rows[0]["interval"], "")]
    steps = {c.measure.step_of(record) for arm in arms for record in arm.finished}
    where = f" at the {' or '.join(sorted(steps, reverse=True))} step" if steps and c.measure.split == "val" else ""
    source = f"; differences from {c.reference.label}" if len(arms) > 1 else ""
    averaged = [arm.label for arm in arms if c.measure.prefers_average(arm.records)]
    notes = [f"Scored with the EMA weights: {', '.join(averaged)}." if averaged else ""]
    unit = ", in %" if c.is_share else ""
    return _by_arm("arms", f"{c.measure.metric}{where}{unit}{source}", arms, columns, notes)


def _tested(c: Comparison, arms: Sequence[Arm], rows: list[dict[str, Any]]) -> Table:
    tests = [row["test"] or {} for row in rows]
    columns = {"mean": [_score(c, test.get("mean")) for test in tests], **_differences(c, arms, tests)}
    return _by_arm("test", "The test split, from each run's best checkpoint. It never chooses", arms, columns)


def _costs(c: Comparison, arms: Sequence[Arm], rows: list[dict[str, Any]]) -> Table:
    tuned = [tuned_values(arm) for arm in arms]
    columns = {key: [_number(own.get(key), ".3g") for own in tuned] for own in tuned for key in own}
    marks = ["*" if row["emulated"] else "" for row in rows]
    columns["train (s)"] = [_seconds(row["train_seconds"], mark) for row, mark in zip(rows, marks, strict=True)]
    notes = [trial_counts(c)]
    if len(c.scored) > 1 and any(row["reach"] and row["reach"]["seconds"] for row in rows):
        columns["to reach (s)"] = [
            _seconds(reach["seconds"], f"{mark} ({reach['runs']}/{row['n']})") if (reach := row["reach"]) else _EMPTY
            for row, mark in zip(rows, marks, strict=True)
        ]
        target = _score(c, c.reference.sample.mean)[0]
        notes.append(f"To reach: until a first evaluation at {target}, among the runs that got there.")
    columns["skipped"] = [_number(row["skipped_steps"], ".3g") for row in rows]
    if name := emulator(*arms):
        other = "a GPU's" if name == "CPU" else "a newer one's"
        notes.append(f"* This {name} emulates 16-bit arithmetic, so these times say nothing of {other}.")
    title = f"{'Tuned values, and median' if any(tuned) else 'Median'} times without evaluation"
    return _by_arm("costs", title, arms, columns, notes)


def _grid(c: Comparison, ablation: Ablation) -> Table:
    *keys, across = ablation.levels
    rows = [
        [*((value, value) for value in place)]
        + [_score(c, ablation.cells[*place, value].sample.mean) for value in ablation.levels[across]]
        for place in itertools.product(*(ablation.levels[key] for key in keys))
    ]
    return Table(
        "grid", f"{c.measure.metric}, with {across} across", [*keys, *ablation.levels[across]], rows, len(keys)
    )


def _effects(c: Comparison, ablation: Ablation) -> Table:
    rows = [
        [(text, text) for text in (effect.key, effect.reference, effect.value)]
        + [_score(c, effect.estimate.value, "+"), _range(c, c.gap_interval(effect.estimate))]
        for effect in ablation.effects
    ]
    header = ["key", "from", "to", "effect", "95% interval"]
    return Table("effects", "Main effects, averaged over the other keys", header, rows, 3, ablation.interactions)


def troubled(c: Comparison) -> list[Record]:
    """Returns the runs that have not finished, apart from diverged and pruned trials, which are normal in tuning."""
    return [r for r in c.records if r.status not in (ENDED if r.role == "trial" else (Status.FINISHED,))]


def show(c: Comparison) -> None:
    for table in tables_of(c, _SHOWN):
        say("")
        say(table.title, wrap=True)
        show_table(table.header, ([text for text, _ in row] for row in table.rows), table.keys)
        for note in table.notes:
            say(note, wrap=True)
    say(f"... and {len(c.arms) - _SHOWN} more arms. --csv and --html hold them all.\n" if len(c.arms) > _SHOWN else "")
    for record in troubled(c)[:_SHOWN]:
        error = (record.summary.get("error") or "").strip()
        say(f"{record.status}: {shell_path(record.path)}{f': {error}' if error else ''}")
    for warning in cautions_of(c):
        log.warning(warning, extra={"wrap": True})
    better = "higher" if c.measure.mode == "max" else "lower"
    say(f"Verdict ({c.measure.metric}, {better} is better): {verdict_of(c)}", wrap=True)
