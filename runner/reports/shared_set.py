"""What changes in a comparison when `compare --on` has scored all the runs on one set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from runner.errors import some
from runner.metrics import Metrics
from runner.reports.arms import label_of, listed
from runner.reports.block import Block
from runner.reports.columns import parts_of
from runner.reports.runs import Rescoring, RunResult, SharedSet


def with_new_scores(
    run: RunResult,
    on: SharedSet,
    scores: Metrics | None = None,
    left_out: Mapping[str, list[float]] | None = None,
    is_chosen: bool = False,
) -> RunResult:
    """Returns the run as if it had been scored on that set alone. `left_out` is the jackknife of the `scores`."""
    monitored = str(run.settings.get("monitor.metric")).partition("/")[0]
    prefixes = dict.fromkeys([on.split, monitored if monitored.startswith(on.split) else on.split])
    metrics = {f"{prefix}/{name}": value for prefix in prefixes for name, value in (scores or {}).items()}
    jackknife = {f"{prefix}/{name}": values for prefix in prefixes for name, values in (left_out or {}).items()}
    others = {name: value for name, value in run.summary.metrics.items() if not name.startswith(("val", "test/"))}
    best = run.summary.best and structs.replace(run.summary.best, selected="model", metrics=metrics)
    data = run.meta.data and structs.replace(
        run.meta.data,
        # Here the folds of one seed are repeats, since each is scored on the whole set.
        fingerprint={"train": run.meta.data.pool or run.fingerprints["train"], on.split: on.fingerprint},
        images={on.split: on.images},
        groupings={},
        folds=None,
        classes_not_in_fold=None,
    )
    return replace(
        run,
        summary=structs.replace(run.summary, metrics=others | metrics, best=best),
        settings={key: value for key, value in run.settings.items() if key not in ("data.fold", "data.folds")},
        meta=structs.replace(run.meta, data=data),
        rescoring=Rescoring(on, jackknife, is_chosen),
    )


def told_apart(runs: Sequence[RunResult], folders: Sequence[Path]) -> list[RunResult]:
    """Adds a setting to runs that are no repeats of one another although their settings are the same.

    Labels may have been added in place between two rounds. And runs that were named one by one are to be compared.
    """
    started = [run for run in runs if run.fingerprints]
    labels = list(map(label_of, parts_of(started)))
    trained_on = [run.fingerprints["train"] for run in started]
    if len(set(zip(labels, trained_on, strict=True))) > len(set(labels)):
        added = {run.path: {"trained_on": run.fingerprints["train"][:8]} for run in started}
    elif len(set(labels)) == 1 and {run.path for run in runs} == set(folders):
        added = {run.path: {"run": str(run.path)} for run in started}
    else:
        added = {}
    return [replace(run, settings=run.settings | added.get(run.path, {})) for run in runs]


def scope_of(block: Block) -> Iterator[str]:
    """Yields what the scores rest on, and so what the verdict is about."""
    if not (on := block.shared_set):
        return
    without = f", without {on.seen:,} that a run was trained on or that belong with those" if on.seen else ""
    yield f"The scores are of {on.images:,} images of {Path(on.data).name}{without}."
    if on.unshared:
        yield f"They cover {some(on.classes)}, and leave out {some(on.unshared)}, which not every run knows."
    fixed = [arm.label for arm in block.scored if arm.sample.is_fixed]
    if fixed and len(block.scored) > 1:
        which = "these trained models" if len(fixed) == len(block.scored) else f"the trained model of {listed(fixed)}"
        yield f"The verdict is about {which}, and not about training again with another seed."


def chosen_on_the_set(block: Block) -> Iterator[str]:
    if names := [run.path.name for run in block.finished if run.rescoring and run.rescoring.is_chosen]:
        yield (
            f"The best checkpoint of {some(names, 3)} was chosen on the run's own validation images, which flatters "
            "its score on any of those. `--at last`, or a test split, is free of that."
        )


def why_images_are_not_counted(block: Block) -> str:
    """Returns the reason, as a clause, why runs that were scored anew have no interval over the images."""
    assert block.shared_set
    images = block.shared_set.images
    if images < 3:
        return f"{images} image(s) are too few for an interval"
    if any(run.rescoring and run.rescoring.jackknife for run in block.finished):
        return "this metric has no interval over the images, as the task's main one has"
    return "an interval over the images needs three independent groups of them with labels, and a task that gives one"
