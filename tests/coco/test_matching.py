import contextlib
import io

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from runner.coco.matching import Curve, matches
from runner.coco.reading import parse_coco
from runner.coco.results import parse_results

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("seed", range(20))
def test_the_counts_are_pycocotools_and_no_threshold_is_better(seed):
    random = np.random.RandomState(seed)

    def box(id):
        place = [*random.uniform(0, 12, 2), *random.uniform(12, 20, 2)]
        return {
            "id": id,
            "image_id": int(random.randint(1, 5)),
            "category_id": int(random.randint(1, 3)),
            "bbox": place,
        }

    objects = [box(id) | {"area": 200, "iscrowd": int(random.rand() < 0.15)} for id in range(1, 20)]
    results = [box(id) | {"score": round(random.uniform(0.1, 1), 1)} for id in range(40)]
    document = {
        "info": {},
        "images": [{"id": id, "file_name": f"{id}.jpg", "width": 40, "height": 40} for id in range(1, 5)],
        "categories": [{"id": id, "name": str(id)} for id in (1, 2)],
        "annotations": objects,
    }
    truth = parse_coco(document, "truth").annotations
    found = parse_results(results, "results", truth, "bbox")
    curve = Curve.of(truth, found, matches(truth, found))

    with contextlib.redirect_stdout(io.StringIO()):
        reference = COCO()
        reference.dataset = document
        reference.createIndex()
        evaluation = COCOeval(reference, reference.loadRes(results), "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
    entries = filter(None, evaluation.evalImgs)
    said = [one for e in entries for one in zip(e["dtScores"], e["dtMatches"][0], e["dtIgnore"][0], strict=True)]
    count, f1s = sum(not one["iscrowd"] for one in objects), []
    for threshold in np.arange(1, 11) / 10:
        hits = [bool(match) for score, match, ignored in said if score >= threshold and not ignored]
        f1s.append(2 * sum(hits) / (len(hits) + count))
        expected = {"precision": np.mean(hits) if hits else None, "recall": sum(hits) / count, "f1": f1s[-1]}
        assert curve.at(threshold) == pytest.approx(expected)
    assert curve.at(curve.best_threshold())["f1"] == pytest.approx(max(f1s))
