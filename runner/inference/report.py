"""Writes the files of `eval`. Its page is one file that works offline."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from runner.data.eval_files import EvalFile
from runner.data.features import Features
from runner.errors import UserError, some
from runner.inference.evaluate import Evaluation
from runner.inference.watch_charts import watch_charts
from runner.metrics import Metrics, is_finite, natural_mode
from runner.reports.charts import COLOURS, Chart, inline_svg
from runner.reports.report import PAGES
from runner.stats.statistics import interval_over_images
from runner.status import Status
from runner.storage.checkpoints import home_of
from runner.storage.directory import RunDirectory
from runner.storage.files import csv_bytes
from runner.storage.outputs import Outputs
from runner.storage.records import Summary
from runner.tasks.builtin import BuiltinTask, Plot, Review
from runner.tasks.drawing import as_jpeg
from runner.tasks.task import Task
from runner.terminal import figure
from runner.text import printable
from runner.training.jackknife import jackknife

# These keep the page under 5 MB.
_GALLERY, _GALLERY_BYTES = 48, 2_500_000
_CLASSES, _POINTS, _TEXT = 200, 400, 160


def report_names(task: Task) -> list[str]:
    """Returns the files that are known before the scoring. A task of the user's own may add others."""
    if isinstance(task, BuiltinTask):
        return [EvalFile.PAGE, EvalFile.PREDICTIONS, EvalFile.PER_CLASS, *task.report_names]
    return [EvalFile.PAGE]


def write_report(evaluation: Evaluation, folder: Path, outputs: Outputs) -> list[Path]:
    task, split, dataset, context = evaluation.trained.task, evaluation.split, evaluation.dataset, evaluation.context
    files = dict(task.report_files(evaluation.predictions, dataset, context))
    if rows := evaluation.per_class:
        files[EvalFile.PER_CLASS] = csv_bytes(list(rows[0]), rows)
    review = ranking = None
    if isinstance(task, BuiltinTask) and (review := task.review_images(evaluation.predictions, dataset, context)):
        is_probes_training_set = evaluation.name == "train" and isinstance(dataset, Features)
        ranking = (task.review_held_out(dataset, context) if is_probes_training_set else None) or review
        ranks = np.argsort(ranking.worst(len(split), only_wrong=False)) + 1

        def row(index: int) -> dict[str, Any]:
            return {"file": split.name(index)} | review.row(index) | {"rank": int(ranks[index])}

        files.setdefault(EvalFile.PREDICTIONS, csv_bytes(list(row(0)), map(row, range(len(split)))))
    files.setdefault(EvalFile.PAGE, _page(evaluation, review, ranking, files.get(EvalFile.CONFUSION)).encode())
    outputs.write({folder / name: content for name, content in files.items()})
    return [folder / name for name in sorted(files)]


def write_divergence_page(home: Path, out: Path | None, overwrite: bool) -> Path | None:
    """Draws the history of a run that diverged before it saved any weights. For any other run, it returns None."""
    rows, summary = _record_of(home)
    if summary.status != Status.DIVERGED or not rows or any(RunDirectory(home).checkpoints.glob("*.pt")):
        return None
    file = (out or home / "eval" / "diverged") / EvalFile.PAGE
    if not out and not file.resolve().is_relative_to(home.resolve()):
        raise UserError(
            f"The report cannot be written at {file}: a link leads out of the run. --out DIR names a place."
        )
    losses = [Chart("", plot.caption, partial(_draw, plot)) for plot in _curves(rows, "loss", summary.step)]
    charts = [(_cut(chart.caption), inline_svg(chart)) for chart in (*losses, *watch_charts(rows)[0])]
    page = PAGES.get_template("diverged.html").render(
        title=home.name, error=_cut(summary.error or "", 2000), charts=charts
    )
    Outputs("eval", overwrite, run=home).write({file: page.encode()})
    return file


def _page(evaluation: Evaluation, review: Review | None, ranking: Review | None, confusion: bytes | None) -> str:
    """Returns the page's HTML. `ranking` is the review that chooses the gallery's images."""
    trained, home = evaluation.trained, home_of(evaluation.trained.file)
    monitored = str(trained.checkpoint.config["monitor"]["metric"]).partition("/")[2]
    rows, summary = _record_of(home)
    plots = [*(review.plots if review else ()), *_curves(rows, monitored, trained.checkpoint.step)]
    watched, not_drawn = watch_charts(rows)
    classes = evaluation.per_class
    return PAGES.get_template("run.html").render(
        title=home.name,
        evaluation=evaluation,
        other=evaluation.is_other_data,
        root=trained.config.data.root and Path(trained.config.data.root).name,
        checkpoint=trained.checkpoint,
        notes=_cut(str(trained.checkpoint.config.get("notes") or ""), 2000),
        scores=list(_scores(evaluation, monitored)),
        charts=[(plot.caption, inline_svg(Chart("", plot.caption, partial(_draw, plot)))) for plot in plots],
        watched=[(chart.caption, inline_svg(chart)) for chart in watched],
        not_drawn=not_drawn and some(not_drawn),
        trouble=summary.trouble,
        classes=classes if len(classes) <= _CLASSES else sorted(classes, key=_first_score)[:_CLASSES],
        confusion=confusion and _embedded(_small_png(confusion), "png"),
        review=review,
        held_out=ranking is not review,
        gallery=list(_gallery(evaluation, ranking)) if ranking else [],
        text=lambda value: _cut(figure(value)),
    )


def _scores(evaluation: Evaluation, monitored: str) -> Iterator[tuple[str, float, tuple[float, float] | None]]:
    """Yields the name, value and interval of the monitored score, and then of each score that is not one class's."""
    scores, split = evaluation.scores, evaluation.split
    left_out = jackknife(evaluation.trained.task, evaluation.predictions, evaluation.dataset, scores, split.groups)
    names = sorted((name for name in scores if "/" not in name or name == monitored), key=lambda n: n != monitored)
    for name in names[:_CLASSES]:
        if (value := scores[name]) is None:
            continue
        values, is_maximised = left_out.get(name), natural_mode(name) == "max"
        yield name, value, interval_over_images(value, values, len(split), is_maximised) if values else None


def _first_score(row: dict[str, Any]) -> float:
    return next((value for value in row.values() if isinstance(value, float)), math.inf)


def _cut(text: str, limit: int = _TEXT) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"


def _gallery(evaluation: Evaluation, review: Review) -> Iterator[dict[str, Any]]:
    room = _GALLERY_BYTES
    for index in review.worst(_GALLERY, only_wrong=evaluation.name != "train" or bool(review.legend)):
        image = evaluation.split.picture(index, review.least_side(index))
        content = b"" if image is None else as_jpeg(review.draw(index, image))
        if (room := room - len(content)) < 0:
            return
        yield {
            "name": evaluation.split.name(index),
            "source": content and _embedded(content, "jpeg"),
            "lines": review.caption(index),
        }


def _embedded(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _small_png(content: bytes) -> bytes:
    picture = Image.open(io.BytesIO(content)).convert("RGB")
    picture.thumbnail((1400, 1400))
    picture.quantize(64).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _record_of(home: Path) -> tuple[list[Metrics], Summary]:
    """Returns the history and the summary of the checkpoint's run, which are empty if that is not at hand."""
    run = RunDirectory(home)
    with suppress(UserError, OSError):
        if run.holds_run():
            return run.rows(), run.summary()
    return [], Summary()


def _curves(rows: list[Metrics], monitored: str, step: int) -> Iterator[Plot]:
    for name in dict.fromkeys([monitored, "loss"]):
        lines = {}
        for metric in (f"{prefix}/{name}" for prefix in ("train", "val", "val_ema")):
            points = [(row["step"], row[metric]) for row in rows if is_finite(row.get(metric))]
            if points := points[:: -1 - len(points) // _POINTS]:
                lines[metric] = [x for x, _ in points], [y for _, y in points]
        if lines:
            at_step = (row.get(f"val/{name}") for row in rows if row["step"] == step)
            mark = next(((step, value) for value in at_step if is_finite(value)), None)
            yield Plot(f"{name} during training", ("step", name), lines, mark)


def _draw(plot: Plot, axes: Any) -> None:
    drawn = [
        axes.plot(*line, "o-" if len(line[0]) < 3 else "-", color=colour, linewidth=1.5)[0]
        for line, colour in zip(plot.lines.values(), COLOURS, strict=False)
    ]
    if plot.mark:
        axes.plot(*plot.mark, "o", color="#1f2328", markerfacecolor="white")
    axes.set(xlabel=printable(plot.axes[0]), ylabel=printable(plot.axes[1]))
    axes.legend(drawn, [_cut(printable(name), 30) for name in plot.lines], fontsize=8, frameon=False)
