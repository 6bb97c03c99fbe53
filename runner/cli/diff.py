"""The `diff` command."""

import argparse
import json
from typing import Any

from runner.jobs.diffing import Difference, diff_runs
from runner.terminal import say, shell_path, show_table

_STAGES = {"data": "the data", "forward": "the forward pass", "gradient": "the gradient", "update": "the update"}


def diff(args: argparse.Namespace) -> tuple[int, Any]:
    difference = diff_runs(args.a, args.b, args.trust)
    if difference.settings:
        rows = [(one.key, _shown(one.old), _shown(one.new)) for one in difference.settings]
        show_table(["setting", shell_path(args.a), shell_path(args.b)], rows)
    else:
        say("The settings are the same.")
    if difference.inputs:
        say(f"These differ in their content: {', '.join(difference.inputs)}.", wrap=True)
    say(_finding(difference), wrap=True)
    if difference.parting:
        say(difference.parting.evidence, wrap=True)
    return 0, difference.as_document()


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _finding(difference: Difference) -> str:
    if parting := difference.parting:
        place = f", in {parting.module}" if parting.module else ""
        if not parting.step:
            return f"The weights differ before the first step{place}."
        return f"The weights first differ after step {parting.step}. It began in {_STAGES[parting.stage]}{place}."
    shorter, longer = sorted(difference.runs, key=lambda run: run.steps)
    same = f"The trained weights are identical through step {shorter.steps}"
    if shorter.steps == longer.steps:
        return f"{same}, the last of both runs."
    return f"{same}, the last of {shell_path(shorter.path)}. The other run goes on to step {longer.steps}."
