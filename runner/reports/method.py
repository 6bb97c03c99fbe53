"""The method behind a comparison, as a paragraph for a paper."""

from runner.reports.comparison import Comparison
from runner.reports.scores import image_count
from runner.status import Status


def method_of(c: Comparison) -> str:
    records = [record for arm in c.arms for record in arm.finished]
    if not records:
        return ""
    steps = " or ".join(sorted({c.measure.step_of(record) for record in records}, reverse=True))
    images, counts = image_count(records, c.measure), sorted({len(arm.sample.scores) for arm in c.scored})
    seeds = f"{counts[0]}" if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    folds = {record.fold for record in records} if "data.fold" not in c.by else ()
    sentences = [
        _tuning(c),
        f"Each arm was trained with {seeds} seed(s), and scored by {c.measure.metric} at the {steps} step"
        f"{f' on {images:,} images' if images else ''}.",
    ]
    if len(folds) > 1:
        sentences.append(
            f"A seed's score is the mean over {len(folds)} cross-validation folds, weighted by their images."
        )
    sentences += [
        "Differences are paired by seed where the arms share seeds.",
        "Their intervals combine a t interval over the seeds with the sampling error of the images, estimated by a "
        "jackknife over fixed groups of images."
        if c.counts_images
        else "Their intervals are t intervals over the seeds, and leave out the sampling error of the images.",
    ]
    if len(c.rule.looks) > 1 and all(c.rule.looks):
        sentences.append(
            f"The arms were compared after {', '.join(map(str, c.rule.looks[:-1]))} and {c.rule.looks[-1]} seeds, each "
            f"time at the level 0.05/{len(c.rule.looks)}. Beaten arms were dropped, and the sweep stopped at its first "
            "answer."
        )
    sentences.append("An arm wins if its interval against every other arm excludes zero.")
    if c.rule.margin:
        sentences.append(
            f"Arms are equivalent if two one-sided tests put every difference within {c.words(c.rule.margin)}."
        )
    if any(arm.count(Status.DIVERGED) for arm in c.arms):
        sentences.append(f"A diverged run counts with a score of {c.worst:.4g}.")
    if any(arm.test for arm in c.arms):
        sentences.append("The test split was scored once for each run, and chose nothing.")
    return " ".join(filter(None, sentences))


def _tuning(c: Comparison) -> str:
    """Returns the sentences on how the arms were tuned, or an empty string if there were no trials."""
    if not (trials := [trial for arm in c.arms for trial in arm.trials]):
        return ""
    keys = " and ".join(dict.fromkeys(key for trial in trials for key in trial.sweep.get("untuned", ["lr_scale"])))
    counts = sorted({len(arm.trials) for arm in c.arms})
    each = f"{counts[0]}" if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    how = ""
    if c.rule.looks:
        how = (
            " The trials were scrambled Sobol points on a log scale around each arm's default. All ran a third of the "
            "schedule, and three eighths finished: the best at that point, and some with learning rates beyond the "
            "best finished trial's if that was the highest or lowest. A range whose best trial lay near an end was "
            "extended tenfold, at most twice."
        )
    return f"Each arm had {each} trials to tune {keys}, on a seed that the comparison does not use.{how}"
