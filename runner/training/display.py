"""A run in the terminal: a progress bar or plain lines while it trains, and a table when it ends."""

import logging
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.console import Console

from runner.clock import Clock
from runner.metrics import Metrics
from runner.terminal import figure, say, show_table, terminal_width
from runner.training.progress import Progress

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(total: int, done: int = 0, wanted: bool = True) -> Iterator[bars.Progress]:
    """A bar with one task, shown only in a terminal."""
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
    if bar.disable:
        yield bar
    else:
        with bar:
            yield bar


class Display:
    def __init__(self, clock: Clock, metric: str, bar: bars.Progress) -> None:
        self._clock = clock
        self._metric = metric
        self._bar = bar
        self._loss: float | None = None
        self._line_at = time.monotonic()

    def advance(self, progress: Progress) -> None:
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
        left = (self._clock.total_steps - row["step"]) * self._clock.batch_size / row["perf/images_per_s"]
        due = self._metric in row or (self._bar.disable and time.monotonic() - self._line_at > _SECONDS_BETWEEN_LINES)
        pieces = [f"step {row['step']}/{self._clock.total_steps}", f"epoch {row['epoch']:.2f}", *parts]
        pieces += [f"{duration(left)} left", _speed(row["perf/images_per_s"])]
        width = (due and terminal_width(sys.stderr)) or math.inf
        while len("  ".join(pieces)) > width and len(pieces) > 2 + len(parts):
            pieces.pop()
        log.info("  ".join(pieces), extra={"file_only": not due})
        if due:
            self._line_at = time.monotonic()


def _speed(rate: float) -> str:
    return f"{rate:,.{int(rate < 20)}f} img/s"


def duration(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 100
        else f"{seconds / 60:.1f} min"
        if seconds < 6000
        else f"{seconds / 3600:.1f} h"
    )


def show_result(summary: dict[str, Any]) -> None:
    best, last = summary["best"], summary["metrics"]
    if best:
        main = best["metric"].partition("/")[2]
        scores = [name for name in (*best["metrics"], *last) if name.startswith(("val/", "val_ema/", "test/"))]
        brief = [n for n in dict.fromkeys(scores) if n.partition("/")[2] == main or _is_headline(n)]
        rows = [
            (n, last[n], None) if n.startswith("test/") else (n, best["metrics"].get(n), last.get(n)) for n in brief
        ]
        show_table(["metric", f"best (step {best['step']})", f"last (step {summary['step']})"], rows)
        if any(name.startswith("val_ema/") for name in brief):
            say(f"The best checkpoint was chosen by the {'EMA' if best['selected'] == 'ema' else 'live'} weights.")
    if last.get("train/skipped_steps"):
        say(f"fp16 skipped {last['train/skipped_steps']} of {summary['step']} steps while it found its loss scale.")
    perf = summary.get("perf", {})
    if perf.get("seconds"):
        shares = {
            phase: perf["phases"].get(phase, 0) / perf["seconds"]
            for phase in ("data", "compute", "evaluation", "saving")
        }
        say(
            f"Time: {duration(perf['seconds'])} "
            f"({', '.join(f'{phase} {share:.0%}' for phase, share in shares.items())})."
        )
        if shares["data"] > 0.5 * shares["compute"] and perf["phases"]["data"] > 5:
            say("The model waited for data. Try more data.workers, a larger data.cache_mb or smaller image files.")


def _is_headline(name: str) -> bool:
    metric = name.partition("/")[2]
    if metric.startswith(("bbox_", "segm_", "keypoints_")):
        return metric.endswith(("_AP", "_AP50", "_AP75"))
    return metric != "best" and "/" not in metric
