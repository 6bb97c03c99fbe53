"""Prints a comparison in the terminal."""

import logging
from collections.abc import Iterable

from runner.reports.cautions import cautions_of
from runner.reports.claim import measures_of, verdict_of
from runner.reports.comparison import Comparison
from runner.reports.overview import is_shown_whole, overview_of
from runner.reports.tables import Table, tables_of
from runner.reports.verdict import block_verdict
from runner.terminal import say, shell_path, show_table

log = logging.getLogger(__name__)

MOST_ARMS = 30


def print_comparison(comparison: Comparison) -> None:
    has_blocks = len(comparison.blocks) > 1
    for block in filter(is_shown_whole, comparison.blocks):
        if has_blocks:
            say(f"\n== {block.title} ==")
        _show(tables_of(block, MOST_ARMS))
        if has_blocks and comparison.has_rivals:
            say("")
            say(f"In this block: {block_verdict(block)}", wrap=True)
    if overview := overview_of(comparison, MOST_ARMS):
        say("\n== All blocks ==")
        _show(overview)
    if (hidden := len(comparison.arms) - MOST_ARMS) > 0:
        say(f"... and {hidden} more arms. --csv and --html hold them all.")
    say("")
    for run in comparison.troubled[:MOST_ARMS]:
        error = (run.summary.error or "").strip()
        say(f"{run.status}: {shell_path(run.path)}{f': {error}' if error else ''}")
    for warning in cautions_of(comparison):
        log.warning(warning, extra={"wrap": True})
    for line in f"Verdict ({measures_of(comparison)}): {verdict_of(comparison)}".split("\n"):
        say(line, wrap=True)


def _show(tables: Iterable[Table]) -> None:
    for table in tables:
        say("")
        say(table.title, wrap=True)
        show_table(table.header, table.texts, table.keys)
        for note in table.notes:
            say(note, wrap=True)
