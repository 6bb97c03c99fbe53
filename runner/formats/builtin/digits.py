"""Reads the handwritten digits that come with scikit-learn."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from runner.data.splits import Source
from runner.tasks.classification.tensors import TensorSplit


def digits() -> Source:
    # Reading scikit-learn's file directly saves the second that importing it takes.
    spec = find_spec("sklearn")
    file = Path(spec.origin).parent / "datasets/data/digits.csv.gz" if spec and spec.origin else None
    if file and file.is_file():
        table = np.loadtxt(file, delimiter=",")
        pixels, labels = table[:, :-1], table[:, -1]
    else:
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
    images = np.rint(pixels.reshape(-1, 1, 8, 8) * 255 / 16).astype(np.uint8)
    return Source({"train": TensorSplit.of(images, labels, [str(digit) for digit in range(10)])})
