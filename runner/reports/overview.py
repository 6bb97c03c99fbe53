"""Lays out the tables that span the blocks, with a column for each workload."""

import math
from collections import defaultdict
from collections.abc import Iterator

from runner.reports.arms import listed
from runner.reports.block import Block, Standing, budget_words
from runner.reports.claim import ratio_words
from runner.reports.comparison import Comparison
from runner.reports.rows import spread
from runner.reports.speedups import budgeted, curve_of, speedups_of
from runner.reports.tables import EMPTY, Cell, Table, by_arm, emulation_note, score_cell
from runner.reports.timing import step_seconds
from runner.stats.speedup import Speedup

_ONE: Cell = ("1", 1)  # the baseline's own speed-up


def overview_of(comparison: Comparison, most_arms: int | None = None) -> list[Table]:
    """Returns the tables of all the blocks together. A comparison with one block has none."""
    labels, workloads = list(comparison.arms)[:most_arms], budgeted(comparison)
    tables = [_by_budget(comparison, blocks, labels) for blocks in workloads.values()]
    if len(comparison.workloads) > 1 and comparison.has_rivals:
        tables.append(_by_workload(comparison, labels))
    if workloads and comparison.baseline:
        tables.append(_speedups(comparison, labels))
    return tables


def is_shown_whole(block: Block) -> bool:
    """Returns whether a block needs its own tables. A column of the overview stands for a shorter, untuned budget."""
    return not block.is_short or any(arm.trials for arm in block.arms)


def _score(block: Block, label: str) -> Cell:
    if not (arm := block.arm(label)) or not arm.sample.scores:
        return EMPTY
    text, standing = score_cell(block.measure, arm.sample.mean)[0], block.standing(label)
    if (sd := spread(arm)) is not None:
        text += f" ± {score_cell(block.measure, sd)[0]}"
    return text if standing is Standing.UNRANKED else f"{text} ({standing})", arm.sample.mean


def _metric(block: Block) -> str:
    return f"{block.measure.metric}, in %" if block.measure.is_fraction else block.measure.metric


def _by_budget(comparison: Comparison, blocks: list[Block], labels: list[str]) -> Table:
    last = blocks[-1]
    columns = [(budget_words([block]), [_score(block, label) for label in labels]) for block in blocks]
    where = f" on {last.workload}" if last.workload else ""
    title = f"{_metric(last)},{where} by budget: the mean and sd over seeds"
    arms = [comparison.arms[label][0] for label in labels]
    return by_arm(f"budgets{last.suffix}", title, arms, columns, keep_empty=True)


def _by_workload(comparison: Comparison, labels: list[str]) -> Table:
    blocks = comparison.longest
    metrics = dict.fromkeys(map(_metric, blocks))
    columns = [(block.workload, [_score(block, label) for label in labels]) for block in blocks]
    at = " at its largest budget" if budgeted(comparison) else ""
    notes = []
    if len(metrics) > 1:
        notes = [f"{block.workload}: {block.measure.metric}, {block.measure.direction}." for block in blocks]
    title = f"{' or '.join(metrics)}, on each workload{at}: the mean and sd over seeds"
    return by_arm("workloads", title, [comparison.arms[label][0] for label in labels], columns, notes, keep_empty=True)


def _speedups(comparison: Comparison, labels: list[str]) -> Table:
    found, workloads = {one.label: one for one in speedups_of(comparison)}, budgeted(comparison)

    def step_cell(blocks: list[Block], label: str) -> Cell:
        if not (arm := blocks[-1].arm(label)) or not (seconds := step_seconds(arm)):
            return EMPTY
        star = "*" if any(run.meta.emulated for run in arm.finished) else ""
        return f"{1000 * seconds:,.{1 if seconds < 0.1 else 0}f}{star}", seconds

    columns = []
    for name, blocks in workloads.items():
        ratios = [_ratio(found[label].workloads[name]) if label in found else _ONE for label in labels]
        columns += [(name or "speed-up", ratios), ("ms a step", [step_cell(blocks, label) for label in labels])]
    if len(workloads) > 1:
        columns.append(("geometric mean", [_ratio(found[one].overall) if one in found else _ONE for one in labels]))
    title = f"Speed-up over {comparison.baseline} in steps, with its 95% interval"
    arms = [comparison.arms[label][0] for label in labels]
    return by_arm("speedup", title, arms, columns, list(_speedup_notes(comparison)), keep_empty=True)


def _speedup_notes(comparison: Comparison) -> Iterator[str]:
    workloads, names_at = budgeted(comparison), defaultdict(list)
    for name, blocks in workloads.items():
        if steps := [f"{count:,}" for count in curve_of(blocks, str(comparison.baseline))]:
            names_at[f"{listed(steps, most=12)} steps"].append(name)
    if len(names_at) > 1:
        yield f"The baseline ran for {', and for '.join(f'{at} on {listed(names)}' for at, names in names_at.items())}."
    else:
        yield from (f"The baseline ran for {at}." for at in names_at)
    arms = [(block, arm) for blocks in workloads.values() for block in blocks for arm in block.arms]
    if left_out := [f"{arm.label} on {block.title}" for block, arm in arms if arm.sample.diverged]:
        yield f"Left out, because a run diverged: {', '.join(left_out)}."
    known = [one for arm in speedups_of(comparison) for one in arm.workloads.values() if one != Speedup()]
    ends = {end for one in known for end in one.interval}
    if ends & {0, math.inf}:
        yield "An interval is open where it reaches past the budgets that were run, or past where a curve flattens."
    yield emulation_note([arm for _, arm in arms])


def _ratio(found: Speedup) -> Cell:
    return EMPTY if found == Speedup() else (ratio_words(found), found.ratio or found.interval[0] or found.interval[1])
