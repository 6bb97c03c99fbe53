"""`eval` and `predict`."""

import argparse
import logging
from typing import Any

from runner.errors import UserError
from runner.inference import predict as predicting
from runner.inference.evaluate import evaluate_trained
from runner.inference.load import open_trained
from runner.storage.checkpoints import home_of
from runner.terminal import say, shell_path, show_table

log = logging.getLogger(__name__)

_SHOWN_ROWS = 100


def evaluate(args: argparse.Namespace) -> tuple[int, Any]:
    trained = open_trained(
        args.run, args.checkpoint, args.overrides, args.trust, [args.config_dir] if args.config_dir else []
    )
    evaluation = evaluate_trained(trained, args.split)
    step, weights = trained.checkpoint["step"], trained.checkpoint["selected"]
    say(
        f"Scored {evaluation.images:,} {args.split} images with the {'EMA' if weights == 'ema' else 'live'} weights "
        f"of step {step}."
    )
    show_table(["metric", "value"], [row for row in evaluation.metrics.items() if row[0].count("/") == 1])
    if evaluation.per_class:
        show_table(list(evaluation.per_class[0]), [list(row.values()) for row in evaluation.per_class[:_SHOWN_ROWS]])

    home = home_of(trained.file)
    folder = args.out or home / "eval" / f"{args.split}-{trained.file.stem}"
    files = []
    try:
        if not args.out and not folder.resolve().is_relative_to(home.resolve()):
            raise OSError("it is a link that leads out of the run")
        files = evaluation.write(folder)
    except OSError as error:
        if args.out:
            raise
        log.warning(f"The per-class files could not be written to {folder} ({error}). --out DIR chooses another place.")
    for file in files:
        say(f"Wrote {shell_path(file)}")
    return 0, {
        "metrics": evaluation.metrics,
        "images": evaluation.images,
        "step": step,
        "weights": weights,
        "per_class": evaluation.per_class,
        "files": list(map(str, files)),
    }


def predict(args: argparse.Namespace) -> tuple[int, Any]:
    if args.out and args.out.suffix.lower() not in (".json", ".csv"):
        raise UserError(f"--out must name a .json or .csv file, not {args.out.name}.")
    if args.draw and args.draw.is_file():
        raise UserError(f"--draw must name a folder, but {args.draw} is a file.")
    files = predicting.image_files(args.paths)
    trained = open_trained(args.run, args.checkpoint, [f"trainer.device={args.device}"], args.trust)
    predictions = predicting.predict_files(trained, files, args.skip_unreadable, args.min_score)
    if args.out:
        predicting.write_predictions(trained.task, predictions, args.out)
        say(f"Wrote the predictions for {len(predictions):,} image(s) to {shell_path(args.out)}")
    elif not args.json:
        header, rows = predicting.as_rows(trained.task, predictions)
        show_table(header, ([row.get(name) for name in header] for row in rows))
    if args.draw:
        predicting.draw_predictions(trained, predictions, args.draw, args.min_score)
        say(f"Drew them in {shell_path(args.draw)}")
    return 0, predictions
