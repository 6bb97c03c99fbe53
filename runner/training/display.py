"""Shows a run in the terminal: a progress bar or plain lines while it trains, and a table when it ends."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

from runner.clock import Clock
from runner.metrics import Metrics
from runner.storage.records import Best, Perf, Summary
from runner.tasks.traits import traits_of
from runner.terminal import figure, say, show_table, terminal_width
from runner.training.progress import Progress

if TYPE_CHECKING:  # It imports torch, which `--help` must not wait for.
    from runner.training.forecast import Forecast

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10
_WORTH_ANNOUNCING = 5  # The time that a run has left is shown if it is at least this many seconds.


@contextmanager
def progress_bar(total: int, done: int = 0, wanted: bool = True) -> Iterator[bars.Progress]:
    """Yields a bar with one task, which is drawn only in a terminal."""
    bar = bars.Progress(
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not (wanted and sys.stderr.isatty()),
    )
    bar.add_task("", total=total, completed=done)
    with nullcontext() if bar.disable else bar:
        yield bar


class Display:
    def __init__(self, clock: Clock, metric: str, bar: bars.Progress, forecast: "Forecast | None" = None) -> None:
        self._forecast = forecast
        self._has_announced = False
        self._clock = clock
        self._metric = metric
        self._bar = bar
        self._loss: float | None = None
        self._line_at = time.monotonic()

    def advance(self, progress: Progress) -> None:
        if not self._has_announced:
            self._seconds_left()  # This announces the first estimate as soon as there is one.
        if self._bar.disable or not progress.recent:
            return
        loss = progress.recent[-1]["loss"]
        self._loss = loss if self._loss is None else 0.9 * self._loss + 0.1 * loss
        rate = self._bar.tasks[0].speed
        speed = f"  {_speed(rate * self._clock.batch_size)}" if rate else ""
        text = f"epoch {self._clock.fractional_epoch(progress.step):.1f}  loss {self._loss:.4f}{speed}"
        self._bar.update(self._bar.task_ids[0], completed=progress.step, description=text)

    def show_row(self, row: Metrics) -> None:
        shown = ["train/loss", self._metric, self._metric.replace("val/", "val_ema/", 1)]
        parts = [f"{name} {figure(row[name])}" for name in dict.fromkeys(shown) if name in row]
        due = self._metric in row or (self._bar.disable and time.monotonic() - self._line_at > _SECONDS_BETWEEN_LINES)
        pieces = [f"step {row['step']}/{self._clock.total_steps}", f"epoch {row['epoch']:.2f}", *parts]
        if left := self._seconds_left():
            pieces.append(f"{_duration(left)} left")
        pieces.append(_speed(row["perf/images_per_s"]))
        width = (due and terminal_width(sys.stderr)) or math.inf
        while len("  ".join(pieces)) > width and len(pieces) > 2 + len(parts):
            pieces.pop()
        log.info("  ".join(pieces), extra={"file_only": not due})
        if due:
            self._line_at = time.monotonic()

    def _seconds_left(self) -> float | None:
        """The first estimate is also said in a line of its own."""
        if not self._forecast or not (parts := self._forecast.seconds_left()):
            return None
        steps, evaluation = parts
        left = steps + evaluation
        if not self._has_announced:
            text = f"The run will take about {_duration(left)} more, {_duration(evaluation)} of it for evaluation."
            log.info(text, extra={"file_only": left < _WORTH_ANNOUNCING})
            self._has_announced = True
        return left


def _speed(rate: float) -> str:
    return f"{rate:,.1f} img/s" if rate < 20 else f"{rate:,.0f} img/s"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    if seconds < 6000:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 3 * 86400 else f"{seconds / 86400:.1f} days"


def show_result(summary: Summary) -> None:
    if summary.best:
        _show_scores(summary.best, summary.metrics, summary.step)
    if skipped := summary.metrics.get("train/skipped_steps"):
        scale = summary.metrics.get("train/loss_scale", 1)
        say(f"fp16 skipped {skipped} of {summary.step} steps, which overflowed. Its loss scale is now {scale:g}.")
    if summary.perf and summary.perf.seconds:
        _show_times(summary.perf)
    if summary.trouble:
        say(f"{summary.trouble.what}\n{summary.trouble.advice}")


def _show_scores(best: Best, last: Metrics, step: int) -> None:
    monitored = best.metric.partition("/")[2]
    scores = [name for name in best.metrics | last if name.startswith(("val/", "val_ema/", "test/"))]
    shown = [name for name in scores if name.partition("/")[2] == monitored or _is_headline(name)]
    rows = [(n, last[n], None) if n.startswith("test/") else (n, best.metrics.get(n), last.get(n)) for n in shown]
    show_table(["metric", f"best (step {best.step})", f"last (step {step})"], rows)
    if any(name.startswith("val_ema/") for name in shown):
        say(f"The best checkpoint was chosen by the {'EMA' if best.selected == 'ema' else 'live'} weights.")


def _show_times(perf: Perf) -> None:
    seconds = {phase: perf.phases.get(phase, 0) for phase in ("data", "compute", "evaluation", "saving")}
    fractions = ", ".join(f"{phase} {spent / perf.seconds:.0%}" for phase, spent in seconds.items())
    say(f"Time: {_duration(perf.seconds)} ({fractions}).")
    if seconds["data"] > max(5, 0.5 * seconds["compute"]):
        say("The model waited for data. Try more data.workers, a larger data.cache_mb or smaller image files.")


def _is_headline(name: str) -> bool:
    metric = name.partition("/")[2]
    return metric != "best" and "/" not in metric and not traits_of(metric).is_detail
