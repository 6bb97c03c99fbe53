"""The `eval`, `predict` and `export` commands."""

import argparse
import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from runner.data.eval_files import EvalFile
from runner.errors import RunError, UserError
from runner.inference import export as exporting
from runner.inference import predict as predicting
from runner.inference.evaluate import evaluate_trained
from runner.inference.inputs import find_inputs, without_overrides
from runner.inference.load import Trained, open_trained
from runner.inference.report import report_names, write_divergence_page, write_report
from runner.inference.writing import json_item, rows_of
from runner.storage.checkpoints import home_of
from runner.storage.outputs import require_writable
from runner.terminal import say, shell_path, show_table

log = logging.getLogger(__name__)

_SHOWN_ROWS, _ROWS_AT_ONCE = 100, 1000


def evaluate(args: argparse.Namespace) -> tuple[int, Any]:
    if args.out:
        require_writable(args.out / EvalFile.PAGE, "--out")
    if page := write_divergence_page(args.run, args.out, args.overwrite):
        raise RunError(f"The run diverged before it saved any weights to score. Its curves are in {shell_path(page)}")
    trained = _opened(args, args.overrides)
    folder, outputs = args.out or _folder_in_run(trained, args.split), trained.outputs("eval", args.overwrite)
    if folder:
        outputs.check(folder / name for name in report_names(trained.task))
    evaluation = evaluate_trained(trained, args.split)
    files = []
    try:
        files = write_report(evaluation, folder, outputs) if folder else []
    except RunError as error:
        if args.out:
            raise
        log.warning(f"{error} --out DIR names one.")

    step, weights = trained.checkpoint.step, trained.checkpoint.selected
    say(
        f"Scored {len(evaluation.split):,} {args.split} images with the {'EMA' if weights == 'ema' else 'live'} "
        f"weights of step {step}."
    )
    show_table(["metric", "value"], [row for row in evaluation.metrics.items() if row[0].count("/") == 1])
    if evaluation.per_class:
        show_table(list(evaluation.per_class[0]), [list(row.values()) for row in evaluation.per_class[:_SHOWN_ROWS]])
    for file in files:
        say(f"Wrote {shell_path(file)}")
    return 0, {
        "metrics": evaluation.metrics,
        "images": len(evaluation.split),
        "step": step,
        "weights": weights,
        "per_class": evaluation.per_class,
        "unknown_classes": evaluation.unknown_classes,
        "files": list(map(str, files)),
    }


def _opened(args: argparse.Namespace, overrides: list[str]) -> Trained:
    return open_trained(args.run, args.checkpoint, overrides, args.trust, [args.config_dir] if args.config_dir else [])


def _folder_in_run(trained: Trained, split: str) -> Path | None:
    """Returns the default place of the report, or None if the run cannot take it. The scores are shown either way."""
    home = home_of(trained.file)
    folder = home / "eval" / f"{split}-{trained.file.stem}"
    try:
        if not folder.resolve().is_relative_to(home.resolve()):
            raise UserError(f"The report cannot be written at {folder}: it is a link that leads out of the run.")
        require_writable(folder / EvalFile.PAGE, "The report")
    except UserError as error:
        log.warning(f"{error} --out DIR chooses another place.")
        return None
    return folder


def predict(args: argparse.Namespace) -> tuple[int, Any]:
    options = predicting.Options(
        min_score=args.min_score,
        top_k=args.top_k,
        skip_unreadable=args.skip_unreadable,
        out=args.out,
        draw=args.draw,
        overwrite=args.overwrite,
        format=args.format,
        unsure=args.unsure,
        every=args.every,
    )
    paths, overrides = without_overrides(args.paths)
    inputs = find_inputs(paths)
    trained = open_trained(args.run, args.checkpoint, [f"trainer.device={args.device}", *overrides], args.trust)
    count, whole = 0, False
    rows: list[dict[str, Any]] = []
    try:
        with closing(predicting.predict(trained, inputs, options)) as results:
            for result in results:
                if result.keys() == {"file", "error"}:
                    continue
                if args.json:
                    args.stdout.write(json_item(result, count))
                elif not (args.out or args.unsure):
                    rows += rows_of(trained.task, result)
                count += 1
                if len(rows) >= _ROWS_AT_ONCE:
                    _show_rows(rows)
        whole = True
    finally:
        _show_rows(rows)
        if args.json and (whole or count):
            args.stdout.write("]\n" if count else "[]\n")
    if options.results:
        say(f"Wrote the predictions for {count:,} image(s) to {shell_path(args.out)}")
    if args.draw:
        say(f"Drew them in {shell_path(args.draw)}")
    return 0, None


def _show_rows(rows: list[dict[str, Any]]) -> None:
    if header := list(dict.fromkeys(name for row in rows for name in row)):
        show_table(header, ([row.get(name) for name in header] for row in rows))
    rows.clear()


def export(args: argparse.Namespace) -> tuple[int, Any]:
    request = exporting.requested(args.out, args.raw, args.shape, args.precision, args.overwrite)
    found = exporting.export(_opened(args, [*exporting.AS_EXPORTED, *args.overrides]), request)
    times, agreement, fp32 = found["milliseconds"], found["agreement"], found["fp32"]
    rows = [["PyTorch", None, f"{times['torch']:.1f}", found["torch_score"]]]
    files = {"fp32": fp32, args.precision: found | {"milliseconds": times["onnxruntime"]}}
    for name, file in files.items():
        rows.append([f"{name} file", f"{file['bytes'] / 1e6:.1f}", f"{file['milliseconds']:.1f}", file["score"]])
    each, inputs = ("a tile", "tiles") if found["tile"] else ("an image", "images")
    show_table(["", "MB", f"ms {each}", f"{found['metric']} on {found['scored_images']:,} images"], rows, names=1)
    if args.precision == "int8":
        say(
            f"{found['layers']['integer']} of {found['layers']['all']} layers compute in int8, and the others only "
            f"store their weights so. It was calibrated on {found['calibration_images']} training {inputs}."
        )
    compared = f"{agreement:.1%} of {found['compared']:,}" if found["compared"] else "there are no"
    say(f"Agreement with predict on {found['images']} validation {inputs}: {compared} {found['unit']}.")
    say(f"Wrote {shell_path(args.out)} ({found['bytes'] / 1e6:.1f} MB), which gives {', '.join(found['outputs'])}.")
    return 0, found
