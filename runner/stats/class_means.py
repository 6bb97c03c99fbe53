"""The scores that weigh every class alike, for one run or for the pooled folds of several."""

import numpy as np


def class_means(labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Means over the classes that occur: for F1 in the labels or the answers, and for recall in the labels."""
    size = max(labels.max(), predicted.max()) + 1
    right, true, said = (
        np.bincount(part, minlength=size) for part in (labels[labels == predicted], labels, predicted[predicted >= 0])
    )
    return {
        "macro_f1": float(np.mean(2 * right[true + said > 0] / (true + said)[true + said > 0])),
        "balanced_accuracy": float(np.mean(right[true > 0] / true[true > 0])),
    }
