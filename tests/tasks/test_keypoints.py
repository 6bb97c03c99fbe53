import json

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

from runner.coco.annotations import Detections
from runner.coco.reading import parse_coco
from runner.tasks.detection.keypoints import best_keypoint_threshold
from support import cli
from support.data import coco_document
from support.painted import finder, save_painted  # noqa: F401

pytestmark = pytest.mark.quick


def test_a_keypoint_that_is_hidden_or_outside_is_flagged_and_not_drawn(finder):  # noqa: F811
    save_painted("a.png", {"rectangle": [10, 20, 30, 40]})
    (result,) = cli("predict", finder("keypointrcnn"), "a.png", "--json", "--draw", "drawn").json
    (found,) = result["detections"]
    assert json.dumps(found["visible"]) == "[true, false, false]"
    assert found["keypoints"] == [25, 40, 1, 10, 20, 0, 140, 160, 0]
    drawn = np.array(Image.open("drawn/a.predicted.jpg")).astype(int)  # It is four times as large.
    assert drawn[160, 100].min() > 200
    for x, y in [(70, 120), (123, 184)]:  # The skeleton's lines to the two others would pass here.
        assert np.abs(drawn[y, x] - [255, 0, 0]).max() < 30


@pytest.mark.parametrize("hidden", [0, 0.3])
def test_validation_chooses_the_confidence_with_the_best_f1(hidden):
    random, document = np.random.RandomState(0), coco_document(20)
    is_labelled = random.rand(40, 3) >= hidden
    is_labelled[0] = False
    for one, marks in zip(document["annotations"], is_labelled, strict=True):
        one["keypoints"][2::3] = (2 * marks).tolist()
    truth = parse_coco(document, "set", "keypoints").annotations
    confidence = 0.01 + 0.6 * random.rand(40, 3) + 0.3 * is_labelled
    points = np.dstack([truth.keypoints[..., :2], confidence])
    found = Detections(truth.image_of_objects(), truth.labels, np.ones(40), truth.boxes, None, points)
    marks, values = (part[is_labelled.any(axis=1)].ravel() for part in (is_labelled, confidence))
    best = max(f1_score(marks, values >= value) for value in values)
    assert f1_score(marks, values > best_keypoint_threshold(truth, found, 0.5)) == pytest.approx(best)
