"""Reads the handwritten digits that come with scikit-learn."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from runner.data.splits import Source
from runner.tasks.classification.tensors import TensorSplit


def digits() -> Source:
    pixels, labels = _pixels_and_labels()
    images = np.rint(pixels.reshape(-1, 1, 8, 8) * 255 / 16).astype(np.uint8)
    return Source({"train": TensorSplit.of(images, labels.copy(), [str(digit) for digit in range(10)])})


@cache
def _pixels_and_labels() -> tuple[np.ndarray, np.ndarray]:
    # Reading scikit-learn's file directly saves the second that importing it takes.
    spec = find_spec("sklearn")
    file = Path(spec.origin).parent / "datasets/data/digits.csv.gz" if spec and spec.origin else None
    if file and file.is_file():
        table = np.loadtxt(file, delimiter=",")
        return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)
