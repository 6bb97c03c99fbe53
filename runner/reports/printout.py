"""Prints a comparison in the terminal."""

import logging

from runner.reports.cautions import cautions_of
from runner.reports.comparison import Comparison
from runner.reports.tables import tables_of
from runner.reports.verdict import verdict_of
from runner.terminal import say, shell_path, show_table

log = logging.getLogger(__name__)

MOST_ARMS = 30


def print_comparison(comparison: Comparison) -> None:
    for table in tables_of(comparison, MOST_ARMS):
        say("")
        say(table.title, wrap=True)
        show_table(table.header, table.texts, table.keys)
        for note in table.notes:
            say(note, wrap=True)
    if (hidden := len(comparison.arms) - MOST_ARMS) > 0:
        say(f"... and {hidden} more arms. --csv and --html hold them all.")
    say("")
    for run in comparison.troubled[:MOST_ARMS]:
        error = (run.summary.error or "").strip()
        say(f"{run.status}: {shell_path(run.path)}{f': {error}' if error else ''}")
    for warning in cautions_of(comparison):
        log.warning(warning, extra={"wrap": True})
    say(f"Verdict ({comparison.measure.metric}, {comparison.measure.direction}): {verdict_of(comparison)}", wrap=True)
