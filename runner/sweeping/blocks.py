"""Sorts a sweep's arms into blocks before any has run.

The verdict's own blocks may be finer, since only a run knows its validation images.
"""

from collections.abc import Sequence

from runner.reports.conditions import competing
from runner.sweeping.plan import Plan, Point


def blocks_of(plan: Plan, across: Sequence[str] | None) -> list[list[Point]]:
    """Returns the first job of each arm, block by block. With None for `across`, all arms compete."""
    if across is None:
        return [list(plan.arms.values())]
    conditions = plan.varied - {*competing(plan.varied, across), "seed", "data.fold"}
    if "data" not in across:
        conditions.discard("data")  # Two options may prepare the same images differently, so the reader tells.
    blocks: dict[tuple[str | None, ...], list[Point]] = {}
    for point in plan.arms.values():
        place = (point.config.node("data")["_target_"], *map(point.varied.get, conditions))
        blocks.setdefault(place, []).append(point)
    return list(blocks.values())
