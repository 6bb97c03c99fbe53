"""Words the decision in sentences that a researcher can quote."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from runner.errors import some
from runner.reports.arms import Arm, listed
from runner.reports.block import Block, favoured_over
from runner.reports.columns import varying_keys
from runner.reports.remarks import remarks_of
from runner.reports.runs import RunResult
from runner.reports.shared_set import scope_of, why_images_are_not_counted
from runner.reports.timing import emulator, in_tf32, speed_ratio, typical_seconds, typical_steps
from runner.stats.rounds import Finding
from runner.stats.statistics import Estimate, difference

_POWER = 1.43  # A true difference of this many half-widths is detected four times in five.
_MOST_SEEDS = 1000


class _Advice(str):
    """A sentence that tells the user what to do next, which has no place in a paper."""


def block_verdict(block: Block, advising: bool = True) -> str:
    return " ".join(one for one in _sentences(block) if one and (advising or not isinstance(one, _Advice)))


def _sentences(block: Block) -> Iterator[str]:
    finding = block.decision.finding
    if finding is not Finding.NONE:
        main = {Finding.WINNER: _winner, Finding.EQUIVALENT: _equivalent, Finding.UNDECIDED: _undecided}[finding]
        yield from main(block)
    elif block.decision.survivors:
        yield from _withheld(block)
    elif block.scored and not block.finished:
        yield "No verdict: every run diverged. Lower lr_scale."
    else:
        count = "only one" if block.scored else "no"
        yield f"No verdict: {count} arm has a score, so there is nothing to compare."
    yield from caveats_of(block)
    if block.absent:
        yield f"{listed(block.absent)} did not run here."
    yield unscored_sentence(block.unscored)


def unscored_sentence(runs: Sequence[RunResult]) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(run.status for run in runs).items())
    return f"Runs without a score: {counts}." if runs else ""


def _name(arm: Arm) -> str:
    """Returns the arm's label. A tuned arm's lr is added, because its result holds only for that lr."""
    return f"{arm.label} (lr {arm.lr:.3g})" if arm.trials and arm.lr else arm.label


def _names(arms: Sequence[Arm]) -> str:
    return listed([_name(arm) for arm in arms])


def _lead(block: Block, gap: Estimate) -> str:
    """Returns the words for the amount by which one arm is better, with its interval."""
    sign, words, interval = block.measure.sign, block.measure.words, block.gap_interval(gap)
    low, high = sorted(sign * end for end in interval or (0, 0))
    within = f" (95% interval {words(low, False)} to {words(high, False)})" if interval else ""
    return f"{words(sign * gap.value)}{within}"


def _speed(arm: Arm, other: Arm) -> str:
    """Returns words such as "1.5 times as fast", or an empty string if the runs show no difference in speed."""
    if not (ratio := speed_ratio(arm, other)):
        return ""
    caveat = f" on this {name}, which emulates 16-bit arithmetic" if (name := emulator(arm, other)) else ""
    return f"{ratio:.1f} times as fast{caveat}" if ratio > 1 else f"{1 / ratio:.1f} times slower{caveat}"


def _winner(block: Block) -> Iterator[str]:
    leader, *beaten = block.scored
    rival = max(beaten, key=lambda arm: block.measure.sign * arm.sample.mean)
    gap, rest = difference(leader.sample, rival.sample), [arm for arm in beaten if arm is not rival]
    further = f", and {_names(rest)} by more" if rest else ""
    yield f"{_name(leader)} wins: it beats {_name(rival)} by {_lead(block, gap)}{further}."
    if block.rule.margin and abs(gap.value) < block.rule.margin:
        yield f"That lead is less than the margin of {block.measure.words(block.rule.margin)}."
    if (steps := typical_steps(leader)) != (others := typical_steps(rival)) and steps and others:
        yield f"It trained for {steps:,} steps, and {rival.label} for {others:,}."
    if speed := _speed(leader, rival):
        yield f"Beside {rival.label}, it trains {speed}."


def _withheld(block: Block) -> Iterator[str]:
    """Yields why a ranking of the arms would mislead."""
    if rival := favoured_over(block.arms, block.measure):
        own, others = (block.measure.chances(arm.finished) for arm in (block.arms[0], rival))
        yield (
            f"No verdict: {_name(block.arms[0])} leads, but its score is the best of {own:.0f} evaluations, against "
            f"{others:.0f} for {_name(rival)}, and so is higher by chance. Choose `compare --at last`, which is free "
            "of that, or `--at best`."
        )
    else:
        yield "No verdict: the leading arms are one and the same experiment."
        yield from _beaten(block)


def _within(block: Block) -> str:
    """Returns the most by which two survivors may differ. It is rounded up, to claim no more than the interval does."""
    step = 10 ** (-4 if block.decision.within < 0.001 else -3) if block.measure.is_fraction else 1e-12
    return block.measure.words(math.ceil(block.decision.within / step) * step)


def _equivalent(block: Block) -> Iterator[str]:
    tied, within = block.survivors, _within(block)
    if len(tied) == 2:
        # The baseline is named second. If neither arm is the baseline, the faster one is named first.
        arm, other = tied
        if block.baseline is arm or (block.baseline is not other and (speed_ratio(arm, other) or 1) < 1):
            arm, other = other, arm
        and_speed = f", and {speed}" if (speed := _speed(arm, other)) else ""
        yield f"Equivalent: {_name(arm)} is within {within} of {_name(other)}{and_speed}."
    else:
        yield f"Equivalent: {_names(tied)} are within {within} of each other."
        arm = min(tied, key=lambda one: typical_seconds(one) or math.inf)
        nearest = min((other for other in tied if other is not arm), key=lambda other: speed_ratio(arm, other) or 1)
        if (speed_ratio(arm, nearest) or 1) > 1:
            yield f"Beside the next fastest, {arm.label} trains {_speed(arm, nearest)}."
    measure, errors = block.measure, 1 - tied[0].sample.mean
    if measure.is_fraction and block.decision.within > errors / 4:
        yield f"For scale, the leader itself falls {measure.words(errors)} short of a perfect score."
    yield from _beaten(block)


def _beaten(block: Block) -> Iterator[str]:
    if dropped := [arm for arm in block.arms if arm.label in block.decision.dropped]:
        yield f"{_names(dropped)} {'is' if len(dropped) == 1 else 'are'} beaten."


def _undecided(block: Block) -> Iterator[str]:
    leader, *rivals = block.survivors
    if block.is_waiting or not rivals:
        lacking = [arm for arm in block.arms if not arm.sample.scores]
        why = f"there is no score of {_names(lacking)}" if lacking else "not all runs have ended"
        yield f"No winner yet: {why}. So far {_name(leader)} is first."
        return
    seen = block.decision.samples
    start = f"Undecided: {_name(leader)} leads, but is not distinguishable from {_names(rivals)}"
    if abs(seen[leader.label].mean - seen[rivals[0].label].mean) < 1e-12:
        start = f"Undecided: {_name(leader)} is level with {_name(rivals[0])}"
    most = block.most_better(block.rule.alpha)  # It is the end of an interval in the table.
    if most is None and block.shared_set and not block.counts_images:
        yield f"{start}: {why_images_are_not_counted(block)}."
    elif any(sample.is_fixed for sample in seen.values()) and most is not None:
        gap = difference(leader.sample, rivals[0].sample)
        yield f"{start}. Its lead over {_name(rivals[0])} is {_lead(block, gap)}."
        yield from _beaten(block)
        yield _Advice("More images would narrow the interval.")
    elif most is None:
        are_forks = all(run.meta.origin for run in leader.runs + rivals[0].runs)
        advice = (
            "Fork with seed=0,1,2 too, or fork a sweep of seeds"
            if are_forks
            else "sweeps=decide adds seeds until it knows"
        )
        yield f"{start}: one seed says nothing about the noise."
        yield _Advice(f"{advice}.")
    else:
        yield f"{start}, and no arm is better than it by more than {block.measure.words(most)}."
        yield from _beaten(block)
        if block.decision.within < (block.rule.margin or 0):
            yield (
                f"So far they are within {_within(block)} of each other, but it takes "
                f"{block.rule.equivalence_seeds} seeds to call them equivalent: fewer can miss a rare bad run."
            )
        if not block.is_short:
            yield _Advice(_outlook(block))


def _outlook(block: Block) -> str:
    """Returns advice on how many seeds or images a decision would take, if the observed differences are true.

    There are two ways to a decision, a winner and an equivalence, and the advice is for the cheaper one. A test is a
    difference, the room that its half-width must fit in, and the test's level.
    """
    decision, rule = block.decision, block.rule
    leader, *rivals = seen = [decision.samples[label] for label in decision.survivors[:20]]
    if min(len(sample.scores) for sample in seen) < 3:
        how = "a new sweep with more" if rule.seed_counts else "sweeps=decide, which adds more"
        return f"Two seeds show too little of the noise to say what it would take. Run {how}."
    # Each way is the fewest seeds that it allows, with its tests.
    ways = [(0, [(gap, gap.value, rule.alpha) for gap in (difference(leader, rival) for rival in rivals)])]
    if rule.margin:
        gaps = itertools.starmap(difference, itertools.combinations(seen, 2))
        ways.append(
            (rule.equivalence_seeds, [(gap, rule.margin - gap.value, 2 * rule.equivalence_alpha) for gap in gaps])
        )
    ways = [(fewest, tests) for fewest, tests in ways if all(room > 0 for _, room, _ in tests)]
    seeds = min((max(fewest, *(_seeds_for(*test) for test in tests)) for fewest, tests in ways), default=math.inf)
    if seeds <= _MOST_SEEDS:
        how = f"a new sweep with 'decide.seeds=[{seeds}]'" if rule.seed_counts else "sweeps=decide"
        return f"It would take about {seeds} seeds. Run {how}: adding seeds until an arm wins finds false winners."
    # The factor 2 leaves half of the allowed variance to the images, and half to the seeds.
    factors = [max(2 * (_POWER * gap.image_term(a) / room) ** 2 for gap, room, a in tests) for _, tests in ways]
    factor = min(factors, default=0)
    if factor > 1 and (images := block.measure.image_count(block.runs)):
        needed = float(f"{factor * images:.2g}")
        return (
            f"More seeds would not tell: it would take about {needed:,.0f} validation images in place of {images:,}, "
            f"or a wider margin.{_folds(block, images)}"
        )
    hint = "" if rule.margin else " With a margin, they could be found equivalent."
    return f"Even {_MOST_SEEDS:,} seeds would probably not tell them apart.{hint}"


def _folds(block: Block, images: int) -> str:
    """Returns a sentence that suggests cross-validation, which scores the training images too, if it applies."""
    plain = [run for run in block.runs if run.settings.get("data.folds", 0) is None]
    spare = min((run.images.get("train", 0) for run in plain), default=0)
    if not spare or block.measure.split != "val":
        return ""
    return f" A new sweep with data.folds=5 would rest on all {images + spare:,} images, for five times the runs."


def _seeds_for(gap: Estimate, room: float, alpha: float) -> float:
    """Returns how many seeds would probably fit the half-width into `room`, or infinity if it takes too many."""
    for seeds in range(gap.seeds + 1, _MOST_SEEDS + 1):
        variance = gap.seed_variance * gap.seeds / seeds
        later = Estimate(0, seeds, variance, seeds - 1, gap.image_variance, gap.image_freedom)
        if _POWER * later.half_width(alpha) <= room:
            return seeds
    return math.inf


def caveats_of(block: Block) -> Iterator[str]:
    """Yields what limits the block's verdict, and so any verdict that rests on it."""
    yield from scope_of(block)
    yield from remarks_of(block)
    if block.decision.finding is Finding.NONE:
        return
    if labels := [arm.label for arm in block.scored if arm.range_to_widen]:
        yield f"The lr of {some(labels)} is at the edge of its range, so a better one may lie beyond."
    # That an fp32 arm used TF32 matters only where precisions are compared.
    if {"trainer.amp", "trainer.tf32"}.intersection(varying_keys(block.finished)):
        for arm in filter(in_tf32, block.arms):
            yield f"{arm.label} computed its {' and '.join(in_tf32(arm))} in TF32."
    yield from itertools.islice(_disagreements(block), 1)
    if not block.counts_images and block.measure.split in ("val", "test"):
        if not block.shared_set:
            yield "This counts the seeds alone: these runs did not save how the score depends on the images."
        elif any(len(arm.sample.scores) > 1 for arm in block.scored):
            yield f"This counts the seeds alone: {why_images_are_not_counted(block)}."


def _disagreements(block: Block) -> Iterator[str]:
    """Yields a sentence for each arm on which the test split, which never takes part in the decision, disagrees."""
    leader, finding = block.arms[0], block.decision.finding
    for arm in block.scored[1:]:
        if gap := block.gap(arm, leader, test=True):
            lead = _lead(block, gap)
            is_level = finding is Finding.EQUIVALENT and arm.label in block.decision.survivors
            if is_level and abs(gap.value) > (block.rule.margin or 0):
                yield f"The test split disagrees: there {arm.label} differs from {leader.label} by {lead}."
            if finding is Finding.WINNER and block.measure.sign * gap.value > 0:
                yield f"The test split disagrees: there {arm.label} is ahead by {lead}."
