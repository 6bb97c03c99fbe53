"""Describes the method behind a comparison, as a paragraph for a paper."""

from collections.abc import Iterable, Iterator

from runner.reports.arms import listed
from runner.reports.block import Block
from runner.reports.comparison import Comparison
from runner.reports.speedups import budgeted, speedups_of


def method_of(comparison: Comparison) -> str:
    blocks = [block for block in comparison.blocks if block.finished]
    sentences = [*_training(blocks), *_inference(blocks), *_over_blocks(comparison)] if blocks else []
    return " ".join(dict.fromkeys(filter(None, sentences)))


def _training(blocks: list[Block]) -> Iterator[str]:
    runs = [run for block in blocks for run in block.finished]
    arms = [arm for block in blocks if any(arm.trials for arm in block.arms) for arm in block.arms]
    if keys := dict.fromkeys(key for arm in arms for trial in arm.trials for key in trial.sweep.untuned):
        trials = _span(len(arm.trials) for arm in arms)
        each = " on each workload" if len({block.workload for block in blocks}) > 1 else ""
        tuned = " and ".join(keys)
        yield f"Each arm had {trials} trials{each} to tune {tuned}, on a seed that the comparison does not use."
        if all(block.measure.split == "val" for block in blocks):
            yield "The trials were scored on the validation images too."
    # The strategy's own account holds only if all the runs followed one plan.
    if all((run.sweep.method, run.sweep.rounds) == (runs[0].sweep.method, runs[0].sweep.rounds) for run in runs):
        yield runs[0].sweep.method
    seeds = _span(len(arm.sample.scores) for block in blocks for arm in block.scored)
    scorings: dict[str, dict[str, None]] = {}
    for block in blocks:
        measure, workload = block.measure, f" ({block.workload})" if block.workload else ""
        places = scorings.setdefault(f"{measure.metric} at the {measure.steps_of(block.finished)} step", {})
        if images := measure.image_count(block.finished):
            is_subset = measure.split == "val" and any(run.settings.get("data.eval_subset") for run in block.finished)
            places[f"{'a fixed subset of ' if is_subset else ''}{images:,} images{workload}"] = None
    scored = [f"{how} on {listed(list(places), most=12)}" if places else how for how, places in scorings.items()]
    seeds += " seed" if seeds == "1" else " seeds"
    yield f"Each arm was trained with {seeds}, and scored by {', and by '.join(scored)}."
    for block in blocks:
        if len(folds := {run.fold for run in block.finished}) > 1 and "data.fold" not in block.by:
            yield f"A seed's score is the mean over {len(folds)} cross-validation folds, weighted by their images."


def _inference(blocks: list[Block]) -> Iterator[str]:
    if on := blocks[0].shared_set:
        yield f"All runs were scored on their {len(on.classes)} shared classes, and on images that none was trained on."
    if any(arm.sample.is_fixed for block in blocks for arm in block.arms):
        yield "An arm with one seed counts as a fixed model, whose score has no noise but that of the images."
    yield "Differences are paired by seed where the arms share seeds."
    without = [block.title for block in blocks if not block.counts_images]
    if len(without) < len(blocks):
        yield (
            "Their intervals combine a t interval over the seeds with the sampling error of the images, estimated by a "
            "jackknife over fixed groups of images."
        )
        yield f"On {listed(without)} they count the seeds alone." if without else ""
    else:
        yield "Their intervals are t intervals over the seeds, and leave out the sampling error of the images."
    yield "An arm wins if its interval against every other arm excludes zero."
    for block in blocks:
        if margin := block.rule.margin:
            yield (
                f"Arms are equivalent if two one-sided tests put every difference within "
                f"{block.measure.words(margin)}, on at least {block.rule.equivalence_seeds} seeds."
            )
        if any(arm.sample.diverged for arm in block.arms):
            yield f"A diverged run counts with a score of {block.measure.worst:.4g}."
    if any(arm.test for block in blocks for arm in block.arms):
        yield "The test split was scored once for each run, and chose nothing."


def _over_blocks(comparison: Comparison) -> Iterator[str]:
    if len(comparison.blocks) > 1 and comparison.has_rivals:
        yield (
            f"The arms were compared within each of {len(comparison.blocks)} blocks, and an arm wins overall only if "
            "it wins in each. Scores of different blocks were never averaged."
        )
    if speedups := speedups_of(comparison):
        yield (
            "A speed-up is the ratio of the steps in which two arms reach the same score: that of the weaker arm at "
            "its largest budget, or where its curve stops rising. Scores between budgets lie on a monotone cubic in "
            "the logarithm of the steps, and its bend is added to their uncertainty. The interval holds the ratios at "
            "which the two scores cannot be told apart, and is open where it reaches past the budgets. An arm counts "
            "as faster only if it is shown to reach the baseline's best score."
        )
        if len(speedups) > 1:
            yield f"Its error rate is divided among the {len(speedups)} arms that are held against the baseline."
        if len(budgeted(comparison)) > 1:
            yield "The ends of the geometric mean's interval are the geometric means of the workloads' ends."


def _span(counts: Iterable[int]) -> str:
    low, *others = sorted(set(counts)) or [0]
    return f"{low} to {others[-1]}" if others else str(low)
