"""The `check` command."""

import argparse
from typing import TYPE_CHECKING, Any

import msgspec

from runner.config.compose import Composer
from runner.config.schema import Config
from runner.errors import UserError, some
from runner.jobs.composing import compose_command, is_sweep
from runner.jobs.single import make_job
from runner.storage.outputs import require_writable
from runner.terminal import say, shell_path, show_table

if TYPE_CHECKING:
    from runner.jobs.checking import Report


def check(args: argparse.Namespace) -> tuple[int, Any]:
    try:
        if args.draw:
            require_writable(args.draw / "sheet", "--draw")
        jobs, warnings, count = _jobs(args)
        from runner.jobs.checking import Checker  # It imports torch, which a config error need not wait for.

        checker = Checker(jobs, args.draw, args.overwrite)
    except UserError as error:
        if not args.json:
            raise
        say(f"Error: {error}")
        return 2, {"classes": [], "splits": {}, "problems": [{"level": "error", "message": str(error)}]}

    for warning in warnings:
        checker.note("warning", warning)
    checker.check_all()
    report = checker.report
    if report.drawn:
        say(f"Drew {len(report.drawn)} sheet(s) in {shell_path(args.draw)}")
    _show(report)
    errors = sum(problem.level == "error" for problem in report.problems)
    say(f"{errors} error(s) must be mended first." if errors else f"Ready to train {count} job(s).")
    return 2 if errors else 0, msgspec.to_builtins(report) | {"jobs": count}


def _jobs(args: argparse.Namespace) -> tuple[dict[str, Config], list[str], int]:
    """Returns one job's config for each arm, the config's warnings, and the number of jobs."""
    composer = Composer([args.config_dir] if args.config_dir else [])
    composer, config = compose_command(composer, args.overrides, args.multirun)
    if not is_sweep(config):
        job = make_job(composer, config, [])
        return {"": job.config}, job.warnings, 1
    from runner.sweeping.plan import Plan
    from runner.sweeping.strategies import choose_strategy

    plan = Plan(composer, config)
    count = choose_strategy(plan).most_runs
    return {point.arm: point.config for point in plan.samples}, plan.warnings, count


def _show(report: "Report") -> None:
    used = report.used
    if report.splits:
        names = [name for name in ("train", "val", "test") if name in report.splits or name in used]
        rows: list[tuple[Any, ...]] = []
        for name in names:
            held = report.splits.get(name, {})
            rows.append((name, held.get("images"), held.get("annotations"), used.get(name, {}).get("images")))
        show_table(["split", "images in the files", "annotations", "images used"], rows)
    for table, first in used.get("train", {}).items():
        if isinstance(first, dict):
            rows = [(row, *(split[table][row] for split in used.values())) for row in first]
            show_table([table.removeprefix("per_"), *used], rows)
    if report.groups:
        rows = [
            (name, len(groups), sum(map(len, groups)), len(groups[0]), some(groups[0], 3))
            for name, groups in report.groups.items()
        ]
        show_table(["split", "groups of images", "images in them", "largest", "it holds"], rows)
    if step := report.step:
        groups = report.param_groups
        show_table(["group", "tensors", "values", "lr", "weight decay"], [list(group.values()) for group in groups])
        say(f"The first of {step.of:,} steps took {step.seconds:.2f} s, with loss {step.loss:.4f}.")
    for problem in report.problems:
        say(f"{problem.level.capitalize()}: {problem.message}")
