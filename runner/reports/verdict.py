"""The decision in sentences that a researcher can quote."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from runner.config.tree import get
from runner.errors import some
from runner.reports.arms import varying_keys
from runner.reports.comparison import Arm, Comparison
from runner.reports.scores import image_count
from runner.reports.timing import emulator, in_tf32, speed_ratio, typical_seconds
from runner.reports.tuning import is_at_edge
from runner.stats.rounds import Finding
from runner.stats.statistics import Estimate, difference

_POWER = 1.43  # A true difference of this many half-widths is detected four times in five.
_MOST_SEEDS = 1000


def verdict_of(comparison: Comparison) -> str:
    finding = comparison.decision.finding
    if finding is Finding.NONE:
        sentences = [_nothing(comparison)]
    else:
        main = {Finding.WINNER: _winner, Finding.EQUIVALENT: _equivalent, Finding.UNDECIDED: _undecided}[finding]
        sentences = [*main(comparison), _edges(comparison), _tf32(comparison), _test_split(comparison)]
        if not comparison.counts_images and comparison.measure.split in ("val", "test"):
            sentences.append(
                "This counts the seeds alone: these runs did not save how the score depends on the images."
            )
    if missing := Counter(record.status for record in comparison.unscored):
        sentences.append(f"Runs without a score: {', '.join(f'{n} {status}' for status, n in missing.items())}.")
    return " ".join(filter(None, sentences))


def _name(arm: Arm) -> str:
    """Returns the arm's label. A tuned arm's lr is added, because its result holds only for that lr."""
    return f"{arm.label} (lr {arm.lr:.3g})" if arm.trials and arm.lr else arm.label


def _names(arms: Sequence[Arm]) -> str:
    names = [_name(arm) for arm in arms]
    return f"{', '.join(names[:-1])} and {names[-1]}" if 1 < len(names) < 6 else some(names, 4)


def _nothing(c: Comparison) -> str:
    if c.scored and not any(arm.finished for arm in c.arms):
        return "No verdict: every run diverged. Lower lr_scale."
    return f"No verdict: {'only one arm has' if c.scored else 'no arm has'} a score, so there is nothing to compare."


def _lead(c: Comparison, gap: Estimate) -> str:
    """Returns the words for the amount by which one arm is better, with its interval."""
    sign, interval = c.measure.sign, c.gap_interval(gap)
    low, high = sorted(sign * end for end in interval or (0, 0))
    within = f" (95% interval {c.words(low, False)} to {c.words(high, False)})" if interval else ""
    return f"{c.words(sign * gap.value)}{within}"


def _speed(arm: Arm, other: Arm) -> str:
    """Returns words such as "1.5 times as fast", or an empty string if the runs show no difference in speed."""
    if not (ratio := speed_ratio(arm, other)):
        return ""
    caveat = f" on this {name}, which emulates 16-bit arithmetic" if (name := emulator(arm, other)) else ""
    return f"{ratio:.1f} times as fast{caveat}" if ratio > 1 else f"{1 / ratio:.1f} times slower{caveat}"


def _tf32(c: Comparison) -> str:
    """Returns a sentence for each fp32 arm that used TF32, which matters only where precisions are compared."""
    if not {"trainer.amp", "trainer.tf32"} & {*varying_keys([r for arm in c.arms for r in arm.finished])}:
        return ""
    return " ".join(
        f"{arm.label} computed its {' and '.join(kinds)} in TF32." for arm in c.arms if (kinds := in_tf32(arm))
    )


def _winner(c: Comparison) -> list[str]:
    leader, *others = c.scored
    rival = max(others, key=lambda arm: c.measure.sign * arm.sample.mean)
    gap = difference(leader.sample, rival.sample)
    rest = [arm for arm in others if arm is not rival]
    further = f", and {_names(rest)} by more" if rest else ""
    sentences = [f"{_name(leader)} wins: it beats {_name(rival)} by {_lead(c, gap)}{further}."]
    if c.rule.margin and abs(gap.value) < c.rule.margin:
        sentences.append(f"That lead is less than the margin of {c.words(c.rule.margin)}.")
    if speed := _speed(leader, rival):
        sentences.append(f"Beside {rival.label}, it trains {speed}.")
    return sentences


def _equivalent(c: Comparison) -> list[str]:
    tied = [c.arm(label) for label in c.decision.survivors]
    # The bound is rounded up, so that the sentence claims no more than the interval does.
    step = 10 ** (-4 if c.decision.within < 0.001 else -3) if c.is_share else 1e-12
    within = c.words(math.ceil(c.decision.within / step) * step)
    if len(tied) == 2:
        # The baseline is named second. If neither arm is the baseline, the faster one is named first.
        arm, other = tied[::-1] if c.baseline is tied[0] or (speed_ratio(*tied) or 1) < 1 else tied
        arm, other = (other, arm) if c.baseline is arm else (arm, other)
        speed = _speed(arm, other)
        and_speed = f", and {speed}" if speed else ""
        sentences = [f"Equivalent: {_name(arm)} is within {within} of {_name(other)}{and_speed}."]
    else:
        sentences = [f"Equivalent: {_names(tied)} are within {within} of each other."]
        arm = min(tied, key=lambda one: typical_seconds(one) or math.inf)
        ratios = {other.label: speed_ratio(arm, other) or 1 for other in tied if other is not arm}
        if min(ratios.values()) > 1:
            nearest = c.arm(min(ratios, key=ratios.__getitem__))
            sentences.append(f"Beside the next fastest, {arm.label} trains {_speed(arm, nearest)}.")
    return [*sentences, _beaten(c)]


def _beaten(c: Comparison) -> str:
    dropped = [arm for arm in c.arms if arm.label in c.decision.dropped]
    return f"{_names(dropped)} {'is' if len(dropped) == 1 else 'are'} beaten." if dropped else ""


def _undecided(c: Comparison) -> list[str]:
    leader, *rivals = (c.arm(label) for label in c.decision.survivors)
    if (
        len(c.scored) < len(c.arms)
        or not rivals
        or (c.unscored and c.rule.looks)
        or any(not r.settings for r in c.unscored)
    ):
        return [f"No winner yet: not all runs have ended. So far {_name(leader)} is first."]
    seen = c.decision.samples
    gap = difference(seen[leader.label], seen[rivals[0].label])
    start = f"Undecided: {_name(leader)} leads, but is not distinguishable from {_names(rivals)}"
    if abs(gap.value) < 1e-12:
        start = f"Undecided: {_name(leader)} is level with {_name(rivals[0])}"
    if c.bound is None:
        return [f"{start}: one seed says nothing about the noise.", "sweeps=decide adds seeds until it knows."]
    return [f"{start}, and no arm is better than it by more than {c.words(c.bound)}.", _beaten(c), _outlook(c)]


def _outlook(c: Comparison) -> str:
    """Returns advice on how many seeds or images a decision would take, if the observed differences are true.

    There are two ways to a decision, a winner and an equivalence, and the advice is for the cheaper one. Each way is a
    list of tests: a difference, the room that its half-width must fit in, and the test's level.
    """
    leader, *rivals = seen = [c.decision.samples[label] for label in c.decision.survivors[:20]]
    ways = [[(gap, gap.value, c.rule.alpha) for gap in (difference(leader, rival) for rival in rivals)]]
    if c.rule.margin:
        gaps = itertools.starmap(difference, itertools.combinations(seen, 2))
        ways.append([(gap, c.rule.margin - gap.value, 2 * c.rule.alpha) for gap in gaps])
    ways = [way for way in ways if all(room > 0 for _, room, _ in way)]
    seeds = min((max(_seeds_for(*need) for need in way) for way in ways), default=math.inf)
    if seeds <= _MOST_SEEDS:
        how = f"a new sweep with 'decide.seeds=[{seeds}]'" if c.rule.looks else "sweeps=decide"
        return f"It would take about {seeds} seeds. Run {how}: adding seeds until an arm wins finds false winners."
    # The factor 2 leaves half of the allowed variance to the images, and half to the seeds.
    factor = min((max(2 * (_POWER * gap.image_term(a) / room) ** 2 for gap, room, a in way) for way in ways), default=0)
    if factor > 1 and (images := image_count(c.records, c.measure)):
        needed = float(f"{factor * images:.2g}")
        return (
            f"More seeds would not tell: it would take about {needed:,.0f} validation images in place of {images:,}, "
            f"or a wider margin.{_folds(c, images)}"
        )
    hint = "" if c.rule.margin else " With a margin, they could be found equivalent."
    return f"Even {_MOST_SEEDS:,} seeds would probably not tell them apart.{hint}"


def _folds(c: Comparison, images: int) -> str:
    """Returns a sentence that suggests cross-validation, which scores the training images too, if it applies."""
    plain = [record for record in c.records if record.settings.get("data.folds", 0) is None]
    spare = min((get(record.meta, "data.images.train") or 0 for record in plain), default=0)
    if not spare or c.measure.split != "val":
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


def _edges(c: Comparison) -> str:
    if not (arms := [arm for arm in c.scored if is_at_edge(arm)]):
        return ""
    return f"The lr of {some([arm.label for arm in arms])} is at the edge of its range, so a better one may lie beyond."


def _test_split(c: Comparison) -> str:
    """Returns a sentence if the test split disagrees with the decision, which it never takes part in."""
    leader, finding = c.arms[0], c.decision.finding
    for arm in c.scored[1:]:
        if not (gap := c.gap(arm, leader, test=True)):
            continue
        is_level = finding is Finding.EQUIVALENT and arm.label in c.decision.survivors
        if is_level and abs(gap.value) > (c.rule.margin or 0):
            return f"The test split disagrees: there {arm.label} differs from {leader.label} by {_lead(c, gap)}."
        if finding is Finding.WINNER and c.measure.sign * gap.value > 0:
            return f"The test split disagrees: there {arm.label} is ahead by {_lead(c, gap)}."
    return ""
