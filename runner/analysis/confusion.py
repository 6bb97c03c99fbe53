"""The confusion matrix as a picture."""

import io
import warnings

import numpy as np

from runner.text import printable

_MOST_CLASSES = 40


def confusion_picture(counts: np.ndarray, labels: list[str]) -> bytes:
    """A PNG. Of many classes, it shows those with the most mistakes."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    involved = counts.sum(axis=0) + counts.sum(axis=1)
    mistakes = involved - 2 * counts.diagonal()
    shown = np.sort([i for i in np.argsort(-mistakes, kind="stable") if involved[i]][:_MOST_CLASSES]).astype(int)
    names = [printable(labels[index])[:30] for index in shown]
    buffer = io.BytesIO()
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        side = 3.5 + 0.35 * len(shown)
        figure = Figure((side + 1, side), layout="constrained")
        axes = figure.subplots()
        cells = axes.imshow(shares[np.ix_(shown, shown)], cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), names)
        axes.set(xlabel="predicted", ylabel="true")
        if len(shown) < np.count_nonzero(involved):
            axes.set_title(f"The {len(shown)} classes with the most mistakes")
        for row, column in np.argwhere(counts[np.ix_(shown, shown)]):
            cell = shown[row], shown[column]
            axes.text(
                column,
                row,
                str(counts[cell]),
                ha="center",
                va="center",
                size=8,
                color="white" if shares[cell] > 0.5 else "black",
            )
        figure.colorbar(cells, shrink=0.7, label="share of the true class")
        figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
