"""What a run saves about its images, against scoring the subsets anew."""

import contextlib
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import runner
from runner.coco import scoring
from runner.coco.reading import parse_coco
from runner.coco.results import parse_results
from runner.coco.subsets import average_precisions, class_matches
from runner.training.jackknife import group_numbers
from support import TINY_DETECTOR, train
from support.parts import Points, own


def test_the_groups_never_change():
    assert group_numbers(101)[:6].tolist() == [6, 12, 40, 36, 16, 37]
    assert set(group_numbers(101)) == set(range(50)) and sorted(group_numbers(7)) == list(range(7))


@pytest.mark.parametrize("resumed", [False, True])
def test_a_classifier_saves_its_scores_without_each_group(resumed):
    # Maximising the loss makes the first evaluation the best.
    base = (*own(), "monitor.metric=loss", "monitor.mode=max", "data.test={_target_:support.parts.Points,size:60}")
    if resumed:
        train("trainer.stop_after_steps=5", base=base)
    run = train(base=base)
    saved = run.read("jackknife.json")
    for which, split, data in [
        ("last", "val", Points(101)),
        ("best", "val", Points(101)),
        ("best", "test", Points(60)),
    ]:
        with torch.no_grad():
            logits = runner.load(run.path, checkpoint=which, trust=True).model(data.images)
        for kept, top1, loss in zip(
            group_numbers(len(data)) != np.arange(50)[:, None],
            *(saved[which][f"{split}/{n}"] for n in ("top1", "loss")),
            strict=True,
        ):
            assert top1 == pytest.approx((logits.argmax(1) == data.targets)[kept].float().mean().item())
            assert loss == pytest.approx(
                torch.nn.functional.cross_entropy(logits[kept], data.targets[kept]).item(), rel=1e-5
            )


def test_a_detector_saves_its_aps():
    run = train("data.val_images=6", "model.detector=maskrcnn", base=TINY_DETECTOR)
    saved = run.read("jackknife.json")["last"]
    assert set(saved) == {f"val/{kind}_AP{iou}" for kind in ("bbox", "segm") for iou in ("", 50, 75)}
    assert Path(run.path, "jackknife.json").stat().st_size < 5000 and len(saved["val/bbox_AP"]) == 6


@pytest.mark.parametrize("evaluator", ["pycocotools", "hotcoco"])
@pytest.mark.parametrize("seed", range(3))
def test_ap_on_a_subset_equals_pycocotools_on_it(seed, evaluator):
    random, objects, results = np.random.RandomState(seed), [], []
    for number in range(1, 61):
        box, place = (
            random.randint(5, 60, 4),
            {"image_id": random.randint(1, 13), "category_id": 1 + random.binomial(3, 0.3)},
        )
        objects.append(
            place | {"id": number, "bbox": box.tolist(), "area": int(box[2] * box[3]), "iscrowd": int(number % 9 == 0)}
        )
        for _ in range(random.randint(3)):
            results.append(place | {"bbox": (box + random.randn(4)).tolist(), "score": round(random.rand(), 1)})
    document = {
        "info": {},
        "images": [{"id": id, "file_name": "x", "width": 128, "height": 128} for id in range(1, 15)],
        "categories": [{"id": id, "name": str(id)} for id in range(1, 6)],
        "annotations": objects,
    }
    truth, subsets = parse_coco(document, "truth").annotations, random.rand(4, 14) < 0.6
    with scoring.matched(
        truth, parse_results(results, "results", truth, "bbox"), "bbox", evaluator, None
    ) as evaluation:
        ours = average_precisions(class_matches(evaluation.evalImgs), subsets)
    for kept, by_iou in zip(subsets, ours, strict=True):
        with contextlib.redirect_stdout(io.StringIO()):
            reference = COCO()
            reference.dataset = document
            reference.createIndex()
            theirs = COCOeval(reference, reference.loadRes([dict(one) for one in results]), "bbox")
            theirs.params.imgIds = (np.flatnonzero(kept) + 1).tolist()
            theirs.evaluate(), theirs.accumulate(), theirs.summarize()
        assert [by_iou.mean(), by_iou[0], by_iou[5]] == pytest.approx(theirs.stats[:3])
