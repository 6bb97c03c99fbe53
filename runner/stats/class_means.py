"""The scores that weigh every class alike, for one run or for the pooled folds of several."""

import numpy as np


def class_means(labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Returns macro-F1 and balanced accuracy.

    F1 is averaged over the classes that occur in the labels or the predictions, and recall over those in the labels.
    """
    size = max(labels.max(), predicted.max()) + 1
    correct, support, called = (
        np.bincount(part, minlength=size) for part in (labels[labels == predicted], labels, predicted[predicted >= 0])
    )
    # For each class, `support` counts its labels and `called` counts its predictions.
    return {
        "macro_f1": float(np.mean(2 * correct[support + called > 0] / (support + called)[support + called > 0])),
        "balanced_accuracy": float(np.mean(correct[support > 0] / support[support > 0])),
    }
