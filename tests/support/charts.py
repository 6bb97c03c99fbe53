"""Spares the tests that are not about charts the time that matplotlib takes to lay them out and draw them."""

import os

DRAWN = "RUNNER_TEST_CHARTS"


def spare_charts(set_attribute=setattr):
    """Unless the test is marked `charts`, has each figure saved blank, and a sweep write no report."""
    from matplotlib.figure import Figure  # Not above, as each job that takes a part from `support` would import it.

    from runner.reports import report

    if DRAWN in os.environ:
        return
    save = Figure.savefig

    def save_blank(figure, *arguments, **options):
        save(Figure(figure.get_size_inches()), *arguments, **options)

    set_attribute(Figure, "savefig", save_blank)
    set_attribute(report, "write_report", lambda *arguments: False)
