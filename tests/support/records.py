"""Made-up runs, for the tests of comparing."""

import json
from pathlib import Path

import numpy as np

from runner.config.tree import put
from runner.reports.runs import RunResult
from runner.status import Status
from runner.storage.records import Best, DataDescription, Meta, Perf, Summary, write_record
from runner.storage.upgrade import REVISION

CLEAR = {"a": [0.90, 0.92, 0.91, 0.93, 0.90], "b": [0.80, 0.83, 0.80, 0.84, 0.81], "c": [0.85, 0.88, 0.85, 0.87, 0.86]}


def record(
    arm, seed, value, status="finished", metric="val/top1", mode="max", best=None, test=None, seconds=1, **settings
):
    flat = {"seed": seed, "model.name": arm, "monitor.metric": metric, "monitor.mode": mode, "optimizer.lr": 0.1}
    flat |= {"lr_scale": 1.0, "data.batch_size": 10} | settings
    value, best = float(value), float(value if best is None else best)
    summary = Summary(
        Status(status),
        step=9,
        metrics={"epoch": 9, metric: value, "val/loss": 1 - value} | ({"test/top1": test} if test else {}),
        best=Best(9, metric, best, "model", {metric: best, "val/loss": 1 - best}),
        perf=Perf(seconds + 5, {"compute": seconds, "evaluation": 5}, peak_memory_mb=100),
    )
    data = DataDescription(fingerprint={}, unsplit=None, images={}, classes=2, skipped_images=0)
    name = "-".join(map(str, [len(arm), arm[0], *settings.values(), seed]))
    return RunResult(Path(name), summary, flat, Meta(defaults_revision=REVISION, data=data))


def records(scores, **options):
    return [record(arm, seed, value, **options) for arm, values in scores.items() for seed, value in enumerate(values)]


def with_images(arm, right, **options):
    """Returns a run for each row of `right`, which says what that run got right, image by image."""
    runs = records({arm: right.mean(axis=1).tolist()}, **options)
    for run, row in zip(runs, right, strict=True):
        left_out = [float(np.delete(row, group).mean()) for group in np.arange(len(row)).reshape(50, -1)]
        run.images["val"], run.fingerprints["val"] = len(row), "one set"
        vars(run)["jackknife"] = {"step": 9, "last": {"val/top1": left_out}}
    return runs


def save(runs):
    for run in runs:
        folder, settings = Path("runs", run.path), {}
        folder.mkdir(parents=True)
        for key, value in run.settings.items():
            put(settings, key, value)
        (folder / "config.yaml").write_text(json.dumps(settings))
        (folder / "jackknife.json").write_text(json.dumps(run.jackknife))
        write_record(folder / "meta.json", run.meta)
        write_record(folder / "summary.json", run.summary)
        final, speed = run.summary.metrics.get("val/top1", 0), 90 / run.summary.perf.phases["compute"]
        rows = [
            {"step": step, "train/loss": 10 / step**2, "val/top1": final - 0.05 * (9 - step), "lr/default": 0.1}
            | {"perf/images_per_s": speed}
            for step in range(1, 10)
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "runs"
