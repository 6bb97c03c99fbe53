"""`compare`."""

import argparse
from pathlib import Path
from typing import Any

from runner.analysis import tables
from runner.analysis.comparison import Question, compare_runs
from runner.analysis.document import as_csv, as_document
from runner.analysis.latex import as_latex
from runner.analysis.runs import load_records
from runner.errors import UserError
from runner.storage.files import write_atomically
from runner.terminal import say, shell_path

_SUFFIXES = {"html": (".html", ".htm"), "csv": (".csv",), "latex": (".tex",)}
_OTHER_FORMATS = {".pdf", ".svg", ".png", ".jpg", ".json", ".xlsx", ".docx"}.union(*_SUFFIXES.values())


def compare(args: argparse.Namespace) -> tuple[int, Any]:
    files: dict[str, Path] = {flag: getattr(args, flag) for flag in _SUFFIXES if getattr(args, flag)}
    for flag, file in files.items():
        if file.is_dir() or file.suffix.lower() in _OTHER_FORMATS.difference(_SUFFIXES[flag]):
            raise UserError(
                f"--{flag} writes a {_SUFFIXES[flag][0]} file, not {file.name}. --figures DIR gives PDF and SVG."
            )
    if args.figures and args.figures.is_file():
        raise UserError(f"--figures must name a folder, but {args.figures} is a file.")
    question = Question(args.by or (), args.metric, args.mode, args.at, args.baseline, args.margin)
    comparison = compare_runs(load_records(args.directories), question)
    tables.show(comparison)
    for flag, file in files.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        if flag == "html":
            from runner.analysis.report import write_report  # matplotlib takes a while to import

            write_report(comparison, file, args.directories[0].name)
        else:
            write_atomically(file, as_csv(comparison) if flag == "csv" else as_latex(comparison).encode())
        say(f"Wrote {shell_path(file)}")
    if args.figures:
        from runner.analysis.charts import write_figures

        say(f"Wrote {len(write_figures(comparison, args.figures))} figure(s) to {shell_path(args.figures)}")
    return 0, as_document(comparison) if args.json else None
