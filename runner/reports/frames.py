"""`runner.runs` and `runner.history`, which give stored runs as pandas DataFrames."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner import extras
from runner.config.changes import RESOLVED
from runner.config.tree import call_text
from runner.errors import UserError
from runner.metrics import Metrics
from runner.reports.runs import RunResult, load_runs
from runner.reports.scores import Measure
from runner.storage.directory import RunDirectory, load_sweep

if TYPE_CHECKING:
    from pandas import DataFrame

    from runner.api import PathLike, Run

Row = dict[str, Any]

_LABELS = ["run", "sweep", "arm", "role", "seed", "status", "lr"]  # Both frames start with these columns.
_RESULTS = ["metric", "score", "step", "best_step", "best_score", "seconds", "parent", "error", "notes"]


def runs(*directories: "PathLike | Run") -> "DataFrame":
    """Returns a row for each run in these folders, or in `outputs`, with its score, last metrics and settings."""
    pandas = extras.require("pandas", "pandas", "runner.runs()")
    found = _runs_in(directories)
    scores = _scores(found)
    parts = [
        pandas.DataFrame(_labels(found), columns=_LABELS),
        pandas.DataFrame([_results(run, scores[run.path]) for run in found], columns=_RESULTS),
        pandas.DataFrame([_numbers(run.summary.metrics) for run in found]),
        pandas.DataFrame([run.meta.choices for run in found]),
        pandas.DataFrame([_settings(run) for run in found]),
    ]
    return _side_by_side(pandas, parts)


def history(*directories: "PathLike | Run") -> "DataFrame":
    """Returns a row for each logged step of each run in these folders, or in `outputs`."""
    pandas = extras.require("pandas", "pandas", "runner.history()")
    found = _runs_in(directories)
    # Each run's rows become columns of numbers at once, which take a fraction of their memory.
    steps = [
        pandas.DataFrame(list(map(_numbers, RunDirectory(run.path).rows() if run.settings else []))) for run in found
    ]
    labels = pandas.DataFrame(_labels(found), columns=_LABELS)
    labels = labels.loc[labels.index.repeat(list(map(len, steps)))].reset_index(drop=True)
    logged = [frame for frame in steps if len(frame)] or [pandas.DataFrame({"step": []}, dtype=int)]
    return _side_by_side(pandas, [labels, pandas.concat(logged, ignore_index=True)])


def _runs_in(directories: Sequence[Any]) -> list[RunResult]:
    places = [one if isinstance(one, str | os.PathLike) else getattr(one, "path", None) for one in directories]
    if None in places:
        raise UserError("Give each folder or run as an argument of its own. A list is unpacked with *.")
    return load_runs([Path(os.path.abspath(os.path.expanduser(str(place)))) for place in places or ["outputs"]])


def _side_by_side(pandas: Any, parts: list["DataFrame"]) -> "DataFrame":
    """Of two columns with one name, such as `seed`, the first is kept."""
    frame = pandas.concat(parts, axis="columns")
    return frame.loc[:, ~frame.columns.duplicated()]


def _labels(found: Sequence[RunResult]) -> list[Row]:
    """A run on its own is an arm, so that a groupby does not drop it."""
    sweep_in, here, rows = cache(load_sweep), Path.cwd(), []

    def shown(path: Path) -> str:
        return (path.relative_to(here) if path.is_relative_to(here) else path).as_posix()

    for run in found:
        sweep = sweep_in(run.path.parent)
        job = sweep.jobs.get(run.path.name) if sweep else None
        place = job or run.meta.sweep
        rows.append(
            {
                "run": shown(run.path),
                "sweep": shown(run.path.parent) if place else "",
                "arm": place.arm if place else run.path.name,
                "role": run.role,
                "seed": run.settings.get("seed", job.seed if job else math.nan),
                "status": run.status.value,
                "lr": math.nan if run.lr is None else run.lr,
            }
        )
    return rows


def _scores(found: Sequence[RunResult]) -> dict[Path, float | None]:
    """Scores each run as a verdict does, which takes the EMA weights for all of an arm's runs or for none."""
    arms = defaultdict(list)
    for run in found:
        arm = (run.path.parent, run.sweep.arm) if run.meta.sweep and not run.is_trial else run.path
        arms[arm, Measure(run.settings.get("monitor.metric") or "", run.settings.get("monitor.mode") or "")].append(run)
    scores: dict[Path, float | None] = {}
    for (_, measure), members in arms.items():
        averaged = measure.prefers_average(members)
        scores |= {run.path: measure.of(run, averaged) for run in members}
    return scores


def _results(run: RunResult, score: float | None) -> Row:
    summary, best = run.summary, run.summary.best
    numbers = {
        "score": score,
        "step": summary.step,
        "best_step": best.step if best else None,
        "best_score": best.value if best else None,
        "seconds": summary.perf.seconds if summary.perf else None,
    }
    parent = run.meta.origin.run if run.meta.origin else None
    texts = {"metric": run.settings.get("monitor.metric"), "parent": parent, "error": summary.error, "notes": run.notes}
    return _numbers(numbers) | texts


def _numbers(metrics: Metrics) -> Row:
    """Turns each None into NaN, since a column that held only None would be one of objects."""
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def _settings(run: RunResult) -> Row:
    """An `auto` that the run never settled counts as missing, so that its column holds only numbers."""
    return _numbers(
        {key: None if value == "auto" == RESOLVED.get(key) else _hashable(value) for key, value in run.settings.items()}
    )


def _hashable(value: Any) -> Any:
    """A groupby cannot take lists or mappings."""
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return call_text(value) if isinstance(value, dict) else value
