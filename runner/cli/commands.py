"""Declares the commands and their arguments. Each command imports what it needs only when it runs."""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import TextIO

from runner.errors import UserError, nearest


class _Parser(argparse.ArgumentParser):
    example: str

    def format_help(self) -> str:
        return f"example: {self.prog} {self.example}\n\n{super().format_help()}"


def _path(text: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text)))


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("it must be a whole number of at least 1")
    return int(text)


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def parsers() -> dict[str, argparse.ArgumentParser]:
    def command(name: str, handler: str, example: str) -> argparse.ArgumentParser:
        """Adds a command. `handler` names its function as MODULE.FUNCTION in this package.

        The function takes the parsed arguments. It returns the exit code and the --json document, unless it has
        written that to `args.stdout` itself.
        """
        made[name] = parser = _Parser(f"runner {name}", allow_abbrev=False)
        parser.example = example
        parser.set_defaults(handler=handler)
        return parser

    made: dict[str, argparse.ArgumentParser] = {}
    run_help = "a run's directory or a checkpoint file"

    resume = command("resume", "runs.resume", example="outputs/mine")
    resume.description = "Continues a run or a sweep from its saved config."
    resume.add_argument("directory", metavar="DIR", type=_path)

    rerun = command("rerun", "rerun.rerun", example="outputs/mine trainer.epochs=20 name=longer")
    rerun.description = "Starts a new run or sweep from a saved one's settings, with these changes."
    rerun.add_argument("directory", metavar="DIR", type=_path)

    fork = command("fork", "fork.fork", example="outputs/mine --at 300 lr_scale=0.3")
    fork.description = "Starts a new run that shares RUN's first steps. A list of values, or a sweep, makes a sweep."
    fork.add_argument("directory", metavar="RUN", type=_path, help="a run or a sweep")
    fork.add_argument("--at", metavar="STEP", type=int, required=True, help="how many steps they share")

    diff = command("diff", "diff.diff", example="outputs/mine outputs/longer")
    diff.description = (
        "Shows the settings in which two runs differ, and the step and place at which their weights part."
    )
    diff.add_argument("a", metavar="A", type=_path, help="a run's directory")
    diff.add_argument("b", metavar="B", type=_path, help="another run's")

    ls = command("ls", "listing.ls", example="outputs")
    ls.description = "Lists runs and sweeps, the newest first."
    ls.add_argument("directory", metavar="DIR", type=_path, nargs="?", help="default: outputs")

    evaluate = command("eval", "inference.evaluate", example="outputs/mine --split val")
    evaluate.description = (
        "Scores a run's checkpoint, and writes a page of its mistakes. Overrides may point at other data."
    )
    evaluate.add_argument("run", metavar="RUN", type=_path, help=run_help)
    evaluate.add_argument("--split", choices=["val", "test", "train"], default="val")
    evaluate.add_argument(
        "--out", metavar="DIR", type=_path, help="for the page and the tables (default: eval/ in the run)"
    )

    predict = command("predict", "inference.predict", example="outputs/mine new_photos --out labels.csv")
    predict.description = "Predicts on images, videos and folders of them. It can write the results as labels."
    predict.add_argument("run", metavar="RUN", type=_path, help=run_help)
    predict.add_argument("paths", metavar="PATH", nargs="+", help="also overrides, such as data.image_size=320")
    predict.add_argument("--out", metavar="PATH", type=_path, help="a .json or .csv file, or with --format a folder")
    predict.add_argument("--format", choices=["yolo", "coco", "labelme"], help="label the images that have no labels")
    predict.add_argument("--unsure", metavar="FILE", type=_path, help="a .csv file of the images, the least sure first")
    predict.add_argument("--every", metavar="N", type=_count, default=1, help="take every Nth frame of a video")
    predict.add_argument("--draw", metavar="DIR", type=_path, help="save each image with its prediction drawn on it")
    predict.add_argument("--min-score", type=float, help="from 0 to 1: drop the detections and labels below it")
    predict.add_argument("--top-k", metavar="N", help="also give the N likeliest classes, or all")
    predict.add_argument("--skip-unreadable", action="store_true", help="leave out damaged files, and list them")
    predict.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")

    export = command("export", "inference.export", example="outputs/mine --out model.onnx")
    export.description = "Writes an ONNX model that takes an image as it is, and checks it."
    export.add_argument("run", metavar="RUN", type=_path, help=run_help)
    export.add_argument("--out", metavar="FILE", type=_path, required=True, help="an .onnx file")
    export.add_argument("--raw", action="store_true", help="the bare network, which takes a prepared batch")
    export.add_argument("--shape", metavar="HxW", help="take only this height and width, with no antialiased resize")
    export.add_argument(
        "--precision", choices=["fp32", "fp16", "int8"], default="fp32", help="fp16 and int8 give a smaller file"
    )

    score = command("score", "score.score", example="val.json results.json")
    score.description = "Scores a COCO results file."
    score.add_argument("annotations", metavar="ANNOTATIONS", type=_path)
    score.add_argument("results", metavar="RESULTS", type=_path)
    score.add_argument("--iou-type", choices=["bbox", "segm", "keypoints"], default="bbox")
    score.add_argument("--evaluator", choices=["auto", "pycocotools", "hotcoco"], default="auto")
    score.add_argument("--sigmas", type=_numbers, help="OKS sigmas, with commas")
    score.add_argument(
        "--max-detections", metavar="N", type=_count, help="of an image (default: 100, or more if needed)"
    )

    check = command("check", "check.check", example="experiment=probe data.root=photos --draw sheets")
    check.description = "Checks the config and data of a run or a sweep, and tries one step. Trains nothing."
    check.add_argument("-m", "--multirun", action="store_true", help="check a sweep")
    check.add_argument("--draw", metavar="DIR", type=_path, help="draw each class's images, and augmented batches")

    compare = command("compare", "compare.compare", example="outputs --html report.html")
    compare.description = "Compares runs and gives a verdict."
    compare.add_argument("directories", metavar="DIR", nargs="+", type=_path, help="runs, or folders that hold them")
    compare.add_argument("--on", metavar="DATA", help="score the runs anew on this set, in the classes that they share")
    compare.add_argument(
        "--classes", metavar="MAP", help="with --on: rename, merge or drop classes, as data.classes does"
    )
    compare.add_argument("--by", metavar="KEY", action="append", help="form arms by this key or group alone")
    compare.add_argument("--across", metavar="KEY", action="append", help="give a verdict for each value of this key")
    compare.add_argument("--label", metavar="OLD=NEW", action="append", help="rename an arm or a workload")
    compare.add_argument("--metric", metavar="NAME", help="default: the monitored one")
    compare.add_argument("--mode", choices=["max", "min"], help="whether the metric is better high or low")
    compare.add_argument(
        "--at", choices=["last", "best"], help="the step whose score counts (default: last; with --on, best)"
    )
    compare.add_argument("--baseline", metavar="ARM", help="take differences from this arm, such as fp32")
    compare.add_argument("--margin", metavar="X", type=float, help="what counts as equal (default: one point, 0.01)")
    compare.add_argument("--latex", metavar="FILE", type=_path, help="booktabs tables, and the method")
    compare.add_argument("--figures", metavar="DIR", type=_path, help="the charts as PDF and SVG")
    compare.add_argument("--html", metavar="FILE", type=_path)
    compare.add_argument("--csv", metavar="FILE", type=_path)

    dashboard = command("dashboard", "runs.dashboard", example="outputs/study")
    dashboard.description = "Saves a W&B comparison workspace for a sweep."
    dashboard.add_argument("directory", metavar="DIR", type=_path)

    sync = command("sync", "runs.sync", example="outputs/mine")
    sync.description = "Sends local history to W&B, one whole W&B run for each run."
    sync.add_argument("directory", metavar="DIR", type=_path)
    sync.add_argument("overrides", metavar="OVERRIDES", nargs="*", default=[], help="such as logger.wandb.entity=NAME")
    sync.add_argument("--force", action="store_true", help="upload anew, whatever the server has")

    for parser in (evaluate, predict, export):
        parser.add_argument("--checkpoint", choices=["best", "last"], default="best")
    for parser in (resume, rerun, fork, evaluate, export, check):
        parser.add_argument("overrides", metavar="OVERRIDES", nargs="*", default=[], help="key=value")
        parser.add_argument("--config-dir", "-cd", metavar="DIR", help="a folder of your own group files")
    for parser in (resume, rerun, fork, diff, evaluate, predict, export, compare):
        parser.add_argument(
            "--trust", action="store_true", help="let the run's config name code from outside the runner"
        )
    for parser in (evaluate, predict, export, check, compare):
        parser.add_argument(
            "--overwrite", action="store_true", help="replace files that this command did not write, but never data"
        )
    for parser in (evaluate, predict, export, score, check, compare, ls, diff):
        parser.add_argument(
            "--json", action="store_true", help="print one JSON document, and all else to standard error"
        )
    return made


def run_command(arguments: Sequence[str]) -> int:
    name, known = arguments[0], parsers()
    if name not in known:
        raise UserError(
            f"There is no command {name!r}.{nearest(name, known)} The commands are {', '.join(known)}. "
            "To train, give only key=value settings."
        )
    args = known[name].parse_intermixed_args(arguments[1:])
    module, _, function = args.handler.partition(".")
    as_json = getattr(args, "json", False)
    with _only_json_on_stdout() if as_json else nullcontext(sys.stdout) as args.stdout:
        code, document = getattr(import_module(f"runner.cli.{module}"), function)(args)
    if as_json and document is not None:
        from runner.storage.files import strict_json

        print(json.dumps(strict_json(document)))
    return code


@contextmanager
def _only_json_on_stdout() -> Iterator[TextIO]:
    """Sends all other output to standard error, even what compiled libraries write to the descriptor directly."""
    sys.stdout.flush()
    kept, stdout = os.dup(1), sys.stdout
    os.dup2(2, 1)
    try:
        with open(kept, "w", closefd=False) as moved, redirect_stdout(sys.stderr):
            yield moved if stdout is sys.__stdout__ else stdout
    finally:
        os.dup2(kept, 1)
        os.close(kept)
