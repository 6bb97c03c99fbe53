"""Importing `blank_figures` spares a test file the time that matplotlib takes to lay out and draw charts."""

import pytest
from matplotlib.figure import Figure


@pytest.fixture(autouse=True)
def blank_figures(monkeypatch):
    save = Figure.savefig

    def save_blank(figure, *arguments, **options):
        save(Figure(figure.get_size_inches()), *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", save_blank)
