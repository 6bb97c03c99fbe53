"""Words what the runs' own records add to a verdict: identical weights, a shared past, and runs that blew up."""

from collections.abc import Iterator
from pathlib import PurePath

from runner.errors import some
from runner.reports.arms import listed
from runner.reports.block import Block
from runner.reports.twins import differ_in_scoring, twins_among

_TROUBLES = {
    "blew_up": "blew up",
    "zero_gradients": "had only zero gradients",
    "all_skipped": "skipped every step",
    "no_updates": "never changed a weight",
}


def remarks_of(block: Block) -> list[str]:
    return [*_identical_weights(block), *_shared_past(block), *_troubles(block)]


def _identical_weights(block: Block) -> Iterator[str]:
    for twins in twins_among(block.arms):
        start = f"{listed([arm.label for arm in twins])} have identical weights on every seed"
        if differ_in_scoring(twins):
            yield f"{start}, so they differ only in how they are scored."
        else:
            yield f"{start}, so what differs had no effect on training."


def _troubles(block: Block) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for run in block.finished:
        if trouble := run.summary.trouble:
            names.setdefault(trouble.kind, []).append(f"{run.path.name} (step {trouble.step})")
    for kind, own in names.items():
        counts = "counts with the score that it" if len(own) == 1 else "count with the scores that they"
        yield f"{some(own, 3)} {_TROUBLES[kind]}, and {counts} ended with."


def _shared_past(block: Block) -> Iterator[str]:
    origins = {arm.label: [run.meta.origin for run in arm.runs if run.meta.origin] for arm in block.arms}
    if not (branches := {label: own for label, own in origins.items() if own}):
        return
    every = [origin for own in branches.values() for origin in own]
    parents, steps = sorted({origin.run for origin in every}), sorted({origin.step for origin in every})
    parent = PurePath(parents[0]).name if len(parents) == 1 else f"{len(parents)} runs"
    when = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    who = "All arms" if len(branches) == len(origins) > 1 else listed(list(branches))
    start = f"{who} {'shares' if len(branches) == 1 else 'share'} a past with {parent}, up to {when}"
    if any(len({origin.root for origin in own}) < len(own) for own in branches.values()):
        yield f"{start}. Seeds vary only the later steps, so the verdict holds for that past, not for runs in general."
    else:
        yield f"{start}, so the verdict speaks of the steps after that."
