"""Words what holds over all the blocks: where each arm wins, ties and loses, and its speed-up."""

import math
from collections.abc import Callable, Iterator, Sequence

from runner.reports.alike import ON_ONE_SET
from runner.reports.arms import listed
from runner.reports.block import Block, Standing, budget_words
from runner.reports.comparison import Comparison
from runner.reports.conditions import unlike_settings
from runner.reports.scores import Measure
from runner.reports.speedups import ArmSpeedup, budgeted, curve_of, speedups_of
from runner.reports.timing import emulator
from runner.reports.verdict import block_verdict, caveats_of, unscored_sentence
from runner.stats.rounds import Finding
from runner.stats.speedup import Speedup

_MOST_ARMS = 6  # The tables hold the others.
_VERBS = {
    Standing.WINS: "wins",
    Standing.TIES: "ties",
    Standing.LOSES: "loses",
    Standing.MISSING: "has no score",
    Standing.UNRANKED: "cannot be ranked",
}


def verdict_of(comparison: Comparison) -> str:
    """Returns the whole verdict. Each sentence on a speed-up follows it on a line of its own, ready to be quoted."""
    if len(comparison.blocks) == 1:
        return block_verdict(comparison.blocks[0])
    own = comparison.gathered(caveats_of)
    sentences = [*_standings(comparison), *own, unscored_sentence(comparison.unscored)]
    for blocks in budgeted(comparison).values():
        for label in list(comparison.arms)[:_MOST_ARMS]:
            if keys := unlike_settings([arm.finished[0] for arm in curve_of(blocks, label).values()]):
                sentences.append(f"The budgets of {label} also differ in {listed(keys)}.")
        if [block for block in blocks if any(arm.trials for arm in block.arms)] == blocks[-1:]:
            sentences.append("The shorter budgets use the values that were tuned for the largest.")
    return f"{' '.join(dict.fromkeys(filter(None, sentences)))}\n{claim_of(comparison)}".strip()


def measures_of(comparison: Comparison) -> str:
    """Returns words such as "val/top1, higher is better". Workloads of different tasks have a metric each."""
    return "; ".join(dict.fromkeys(f"{block.measure.metric}, {block.measure.direction}" for block in comparison.blocks))


def _standings(comparison: Comparison) -> Iterator[str]:
    blocks, finding = comparison.blocks, comparison.finding
    if not comparison.has_rivals:
        yield (
            f"No verdict: no two arms ran under the same conditions ({listed([block.label for block in blocks])}), and "
            "scores are ranked only within one. Add an axis, as in optimizer=sgd,adamw, to compare arms in each."
        )
        if len({run.fingerprints.get("val") for block in blocks for run in block.finished}) > 1:
            yield ON_ONE_SET
        return
    every = f"in {'both' if len(blocks) == 2 else f'each of the {len(blocks)}'} blocks"
    if finding is Finding.WINNER:
        yield f"{comparison.winner} wins {every}: {_places(comparison, blocks)}."
        return
    if finding is Finding.EQUIVALENT:
        yield f"Equivalent: {listed(comparison.unbeaten)} are within the margin of each other {every}."
    elif finding is Finding.NONE:
        yield "No verdict: no block has one."
        return
    elif any(block.is_waiting for block in blocks):
        yield "No overall winner yet."
    elif any(len(comparison.where(label, Standing.WINS)) == len(blocks) for label in comparison.arms):
        yield "No overall winner, since not every arm ran in every block."
    else:
        yield "No arm wins in every block."
    labels = [label for label in comparison.arms if finding is Finding.UNDECIDED or label not in comparison.unbeaten]
    if len(comparison.arms) == 2 and not any(comparison.where(label, Standing.MISSING) for label in labels):
        labels = labels[:1]  # The other's record is the mirror image.
    for label in labels[:_MOST_ARMS]:
        places = {verb: comparison.where(label, standing) for standing, verb in _VERBS.items()}
        yield f"{label} {'; it '.join(f'{verb} {_places(comparison, own)}' for verb, own in places.items() if own)}."
    if any(block.lacks_seeds for block in blocks):
        yield "One seed says nothing about the noise. sweeps=decide adds seeds until it knows."
    ties = [block for label in labels for block in comparison.where(label, Standing.TIES)]
    if any(block.decision.finding is Finding.UNDECIDED for block in ties):
        yield "A tie says that the runs do not tell the arms apart, not that they are equal."


def _places(comparison: Comparison, blocks: Sequence[Block]) -> str:
    """Returns words such as "on data=digits at every budget"."""
    workloads_at: dict[str, list[str]] = {}
    for workload, every in comparison.workloads.items():
        if not (own := [block for block in blocks if block.workload == workload]):
            continue
        if len(every) == 1:
            budgets = ""
        elif len(own) == len(every):
            budgets = " at every budget"
        else:
            budgets = f" at {budget_words(own)}"
        workloads_at.setdefault(budgets, []).append(workload)
    places = [f"on {listed(names, most=12)}{at}" if any(names) else at.strip() for at, names in workloads_at.items()]
    return ", and ".join(places)


def claim_of(comparison: Comparison) -> str:
    """Returns a sentence for each arm that gives its speed-up over the baseline, or nothing without several budgets."""
    return "\n".join(_claim(comparison, one) for one in speedups_of(comparison)[:_MOST_ARMS])


def _claim(comparison: Comparison, found: ArmSpeedup) -> str:
    blocks = [block for own in budgeted(comparison).values() for block in own]
    metrics = {block.measure.metric for block in blocks}
    if all(one == Speedup() for one in found.workloads.values()):
        why = _lack(comparison, found.label)
        return f"These runs give no speed-up of {found.label} over {comparison.baseline}: {why}."
    amounts = [_amount(one, comparison.workloads[name][0].measure, name) for name, one in found.workloads.items()]
    opening = "So far, to" if any(block.is_waiting for block in blocks) else "To"
    start = f"{opening} reach the same {metrics.pop() if len(metrics) == 1 else 'score'} as {comparison.baseline}"
    clauses = [f"{start}, {found.label} needs {listed(amounts, most=12)}"]
    if len(amounts) > 1 and (mean := found.overall) != Speedup():
        clauses.append(f"by geometric mean it needs {_amount(mean, blocks[0].measure)}")
    if costs := sorted({f"{cost:.1f}" for cost in found.step_costs.values()}, key=float):
        arms = [arm for block in blocks for arm in block.arms if arm.label in (found.label, comparison.baseline)]
        caveat = f" on this {name}, which emulates 16-bit arithmetic" if (name := emulator(*arms)) else ""
        clauses.append(f"its step takes {' to '.join(dict.fromkeys([costs[0], costs[-1]]))} times as long{caveat}")
    return f"{'; '.join(clauses)}."


def _lack(comparison: Comparison, label: str) -> str:
    """Returns why an arm has no speed-up on any workload."""
    seeds = 0
    for blocks in budgeted(comparison).values():
        curves = [curve_of(blocks, one).values() for one in (label, str(comparison.baseline))]
        counts = [[len(arm.sample.scores) for arm in curve if not arm.sample.diverged] for curve in curves]
        if all(len(own) > 1 for own in counts):
            seeds = max(seeds, min(map(min, counts)))
    if not seeds:
        return "each needs two budgets at which no run diverged or could stop early"
    if seeds == 1:
        return "one seed says nothing about the noise"
    return f"on {seeds} seeds, noise hides what a larger budget gains. It takes more seeds, or budgets further apart"


def _amount(found: Speedup, measure: Measure, workload: str = "") -> str:
    """Returns what an arm needs on a workload, with the score that is matched and the interval."""
    where, at = f" on {workload}" if workload else "", ""
    if found == Speedup():
        return f"an unknown number of steps{where}"
    if found.match:
        score = measure.sign * found.match.score
        at = f"at {score:.1%}; " if measure.is_fraction else f"at {score:.3g}; "
    if not (found.is_faster or found.is_slower):
        ratio = f"speed-up {found.ratio:.2f}, " if found.ratio else ""
        return f"neither clearly fewer nor more steps{where} ({at}{ratio}95% interval {_interval(found)})"
    steps = f"times {'fewer' if found.is_faster else 'more'} steps{where}"
    if found.is_slower:
        low, high = found.interval
        found = Speedup(found.ratio and 1 / found.ratio, (1 / high, 1 / low if low else math.inf))
    if found.ratio is None:
        return f"at least {_outwards(found.interval[0], math.floor)} {steps} (with 95% confidence)"
    return f"{found.ratio:.2f} {steps} ({at}95% interval {_interval(found)})"


def ratio_words(found: Speedup) -> str:
    """Returns a speed-up for a table or a figure: "1.40 (1.21 to 1.66)", or only its bound if the curves never meet."""
    return _interval(found) if found.ratio is None else f"{found.ratio:.2f} ({_interval(found)})"


def _interval(found: Speedup) -> str:
    """Returns a speed-up's interval, which is open where it reaches past the budgets that were run."""
    low, high = found.interval
    if math.isinf(high):
        return f"{_outwards(low, math.floor)} or more" if low else "unbounded"
    upper = _outwards(high, math.ceil)
    return f"{_outwards(low, math.floor)} to {upper}" if low else f"{upper} or less"


def _outwards(end: float, rounding: Callable[[float], int]) -> str:
    """Formats an interval's end. It is rounded outwards, to claim no more than the interval does."""
    return f"{rounding(round(100 * end, 6)) / 100:.2f}"
