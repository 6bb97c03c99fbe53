"""What a sweep over budgets saves by training their common steps once."""

from functools import partial
from pathlib import Path

from benchmarks.measuring import Rows, Setup, interleaved, ratio, row, seconds

_BUDGETS = (400, 800, 1600, 3200)
_SETTINGS = ("data=digits", "optimizer=adamw", "scheduler=wsd", "logger=none")


def _sweep(scratch: Path) -> float:
    import runner

    budgets = f"trainer.max_steps={','.join(map(str, _BUDGETS))}"
    return seconds(partial(runner.sweep, *_SETTINGS, budgets, f"output_root={scratch}"))


def _each_alone(scratch: Path) -> float:
    import runner

    return sum(
        seconds(partial(runner.train, *_SETTINGS, f"trainer.max_steps={steps}", f"output_root={scratch}"))
        for steps in _BUDGETS
    )


def shared_steps(setup: Setup) -> Rows:
    """Each side runs in one process that has torch imported. The time of the sweep includes its report."""
    contenders = {"sweep": partial(_sweep, setup.scratch), "alone": partial(_each_alone, setup.scratch)}
    times = interleaved(contenders, setup.repeats)
    yield row("four budgets that halve, as a sweep, s", times["sweep"])
    yield row("each alone, s", times["alone"])
    yield ratio("sweep / alone", times["sweep"], times["alone"])
