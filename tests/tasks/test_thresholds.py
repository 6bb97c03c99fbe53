"""No image has a say in the threshold at which it is scored."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics

from runner import components
from runner.coco.annotations import Detections
from runner.coco.reading import parse_coco
from runner.tasks.builtin import threshold_folds
from runner.tasks.detection.split import ObjectSplit
from runner.tasks.multilabel.split import TagSplit

pytestmark = pytest.mark.quick


def best_cut(true, values, objects):
    """Tries every threshold, and returns the middle of the best gap."""
    ranked = np.append(np.sort(values)[::-1], 0)
    f1 = [2 * true[values >= value].sum() / ((values >= value).sum() + objects) for value in ranked[:-1]]
    return ranked[np.argmax(f1) : np.argmax(f1) + 2].mean() if true.any() else 0.5


def tagged(random, images, classes):
    truth = random.rand(images, classes) < 0.15
    logits = torch.tensor(random.randn(images, classes) + 0.5 * truth - 1).float()
    return truth, [components.Multilabel(classes, 0, 0, 0, None).predict(lambda x: x, (logits, torch.tensor(truth)))]


def test_validations_f1_is_near_that_of_new_images():
    random, found = np.random.RandomState(0), {"fitted": [], "cross-fitted": [], "new": []}
    for _ in range(40):
        (_, val), (_, test) = tagged(random, 30, 8), tagged(random, 500, 8)
        task = components.Multilabel(8, 0, 0, 0, None, cross_fit_thresholds=True)
        scores = task.score(val, None)
        plain = components.Multilabel(8, 0, 0, 0, None, cross_fit_thresholds=False).score(val, None)
        assert [scores[name] for name in task.calibration] == [plain[name] for name in task.calibration]
        assert task.calibrated(scores).on_validation().score(val, None) == scores
        for name, value in zip(found, (plain, scores, task.calibrated(scores).score(test, None)), strict=True):
            found[name].append(value["macro_f1"])
    fitted, crossed, new = map(np.mean, found.values())
    assert fitted > new + 0.12 and abs(crossed - new) < 0.05


def test_each_group_of_images_gets_the_thresholds_of_the_others():
    truth, predictions = tagged(np.random.RandomState(1), 60, 3)
    groups, values = np.arange(60) // 12, predictions[0].probabilities
    dataset = SimpleNamespace(split=TagSplit(None, truth, list("abc"), groups))
    given = np.zeros_like(truth)
    for group in range(5):
        for c in range(3):
            true = truth[groups != group, c]
            cut = best_cut(true, values[groups != group, c], true.sum())
            given[groups == group, c] = values[groups == group, c] >= cut
    task = components.Multilabel(3, 0, 0, 0, None, cross_fit_thresholds=True)
    assert task.score(predictions, dataset)["micro_f1"] == pytest.approx(
        metrics.f1_score(truth, given, average="micro")
    )
    recalls = [row["recall"] for row in task.class_rows(predictions, dataset, {})]
    assert recalls == pytest.approx(metrics.recall_score(truth, given, average=None))


@pytest.mark.parametrize("seed", range(3))
def test_a_detectors_images_get_the_threshold_of_the_others(seed):
    random, boxes = np.random.RandomState(seed), np.array([[0.0, 0, 9, 9], [20, 0, 9, 9], [40, 0, 9, 9]])
    document = {
        "images": [{"id": id, "width": 50, "height": 10} for id in range(20)],
        "annotations": [{"image_id": id, "category_id": 1, "bbox": boxes[0].tolist()} for id in range(20)],
        "categories": [{"id": 1, "name": "a"}],
    }
    dataset = SimpleNamespace(split=ObjectSplit(parse_coco(document, "set").annotations))
    true = np.tile([True, False, False], (20, 1))
    values = 0.7 * random.rand(20, 3) + 0.2 * true
    predictions = [[Detections(np.full(3, id), np.zeros(3, int), values[id], boxes) for id in range(20)]]
    folds = threshold_folds(20, dataset)
    cuts = [best_cut(true[folds != fold].ravel(), values[folds != fold].ravel(), 16) for fold in folds]
    given = (values >= np.array(cuts)[:, None]).ravel()

    task = components.Detection("bbox", "pycocotools", 0, cross_fit_thresholds=True)
    scores = task.score(predictions, dataset)
    expected = metrics.precision_recall_fscore_support(true.ravel(), given, average="binary")[:3]
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert scores["threshold"] == pytest.approx(best_cut(true.ravel(), values.ravel(), 20))
    fixed = task.calibrated(scores).score(predictions, dataset)["f1"]
    assert fixed == pytest.approx(metrics.f1_score(true.ravel(), values.ravel() >= scores["threshold"]))
    assert components.Detection("bbox", "pycocotools", 0, None, False).score(predictions, dataset)["f1"] == fixed
