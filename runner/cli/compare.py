"""The `compare` command."""

import argparse
from typing import Any

from runner.inference.comparing import Exports, compare_and_export
from runner.reports.document import as_document
from runner.reports.printout import print_comparison
from runner.reports.question import Question
from runner.terminal import say, shell_path


def compare(args: argparse.Namespace) -> tuple[int, Any]:
    exports = Exports(args.html, args.csv, args.latex, args.figures, args.overwrite)
    question = Question(
        args.by or (), args.metric, args.mode, args.at, args.baseline, args.margin, args.across or (), args.label or ()
    )
    comparison, figures = compare_and_export(args.directories, question, exports, args.on, args.trust, args.classes)
    print_comparison(comparison)
    for file in exports.files.values():
        say(f"Wrote {shell_path(file)}")
    if args.figures:
        say(f"Wrote {len(figures)} figure(s) to {shell_path(args.figures)}")
    return 0, as_document(comparison) if args.json else None
