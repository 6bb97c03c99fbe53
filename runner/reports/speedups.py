"""Gathers each arm's speed-up over the baseline, on the workloads that ran at several budgets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

from runner.reports.arms import Arm
from runner.reports.block import Block
from runner.reports.comparison import Comparison
from runner.reports.timing import step_cost
from runner.stats.speedup import Speedup, geometric_mean, speedup


@dataclass(frozen=True)
class ArmSpeedup:
    label: str
    workloads: dict[str, Speedup]  # A workload on which nothing can be estimated has an empty one.
    step_costs: dict[str, float]  # how many times as long as the baseline's a step takes, where that is known

    @property
    def overall(self) -> Speedup:
        """The geometric mean over the workloads. If one of them shows nothing, so does the mean."""
        every = list(self.workloads.values())
        return geometric_mean(every) if len(every) > 1 else every[0]


def budgeted(comparison: Comparison) -> dict[str, list[Block]]:
    """Returns the blocks of each workload on which arms competed at several budgets."""
    return {name: blocks for name, blocks in comparison.workloads.items() if len(blocks) > 1 and comparison.has_rivals}


@lru_cache(maxsize=1)  # The sentence, the table and the figure all ask for it.
def speedups_of(comparison: Comparison) -> list[ArmSpeedup]:
    """Returns the speed-up of each arm but the baseline. It is empty unless some workload ran at several budgets."""
    workloads, baseline = budgeted(comparison), comparison.baseline
    if not workloads or baseline is None:
        return []
    labels, found = [label for label in comparison.arms if label != baseline], []
    for label in labels:
        estimates, costs = {}, {}
        for workload, blocks in workloads.items():
            sign, alpha = blocks[0].measure.sign, min(block.rule.alpha for block in blocks) / len(labels)
            ours, theirs = (
                {steps: arm.sample.signed(sign) for steps, arm in curve_of(blocks, one).items()}
                for one in (label, baseline)
            )
            estimates[workload] = speedup(ours, theirs, alpha) or Speedup()
            arm, other = blocks[-1].arm(label), blocks[-1].arm(baseline)
            if arm and other and (cost := step_cost(arm, other)):
                costs[workload] = cost
        found.append(ArmSpeedup(label, estimates, costs))
    return found


def curve_of(blocks: Sequence[Block], label: str) -> dict[int, Arm]:
    """Returns an arm's runs by the number of steps that they took, the shortest first.

    Runs that may stop early are left out, because their steps are a result and not a budget.
    """
    curve = {}
    for arm in filter(None, (block.arm(label) for block in blocks)):
        if arm.finished and arm.sample.scores and not any(run.settings.get("monitor.patience") for run in arm.runs):
            curve[round(fmean(run.summary.step for run in arm.finished))] = arm  # Folds can differ by a step.
    return dict(sorted(curve.items()))
