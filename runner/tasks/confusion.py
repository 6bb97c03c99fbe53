"""Draws a confusion matrix."""

import io
import warnings

import numpy as np

from runner.text import printable

_MOST_CLASSES = 40


def confusion_picture(true: np.ndarray, predicted: np.ndarray, labels: list[str]) -> bytes:
    """Returns a PNG, given each case's two indices into `labels`. It shows the classes with the most mistakes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    def tally(indices: np.ndarray) -> np.ndarray:
        return np.bincount(indices, minlength=len(labels))

    involved = tally(true) + tally(predicted)
    mistakes = involved - 2 * tally(true[true == predicted])
    shown = np.sort([i for i in np.argsort(-mistakes, kind="stable") if involved[i]][:_MOST_CLASSES]).astype(int)
    # Only the shown cells are counted: all of them would take memory by the square of the classes.
    inside = np.isin(true, shown) & np.isin(predicted, shown)
    counts = np.zeros((len(shown), len(shown)), dtype=np.int64)
    np.add.at(counts, (np.searchsorted(shown, true[inside]), np.searchsorted(shown, predicted[inside])), 1)
    fractions = counts / np.maximum(tally(true)[shown, None], 1)
    names = [printable(labels[index])[:30] for index in shown]
    buffer = io.BytesIO()
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        side = 3.5 + 0.35 * len(shown)
        figure = Figure((side + 1, side), layout="constrained")
        axes = figure.subplots()
        cells = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), names)
        axes.set(xlabel="predicted", ylabel="true")
        if len(shown) < np.count_nonzero(involved):
            axes.set_title(f"The {len(shown)} classes with the most mistakes")
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", size=8, color=colour)
        figure.colorbar(cells, shrink=0.7, label="fraction of the true class")
        figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
