import contextlib
import copy
import io
import itertools
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from runner.coco import masks, scoring
from runner.coco.json_file import load_json
from runner.coco.matching import confusions
from runner.coco.reading import parse_coco, read_coco
from runner.coco.results import parse_results, result_records
from runner.errors import UserError
from support import cli, refused
from support.data import coco_document, own_results, write_coco

pytestmark = pytest.mark.quick

EVALUATORS = ["pycocotools", "hotcoco"]
KINDS = ["bbox", "segm", "keypoints"]


def score(document, results, *options):
    write_coco("truth.json", document)
    Path("results.json").write_text(json.dumps(results))
    return cli("score", "truth.json", "results.json", "--json", *options).json["metrics"]


def rle(polygons):
    return coco_mask.merge(coco_mask.frPyObjects(polygons, 48, 64))


QUIRKS = {
    "string ids": lambda a: a.update(id=f"a{a['id']}", image_id=str(a["image_id"]), category_id=str(a["category_id"])),
    "float ids": lambda a: a.update(image_id=float(a["image_id"]), category_id=f"{a['category_id']}.0"),
    "repeated ids": lambda a: a.update(id=1),
    "no id, area or iscrowd": lambda a: [a.pop(key) for key in ("id", "area", "iscrowd")],
    "nulls": lambda a: a.update(area=None, iscrowd=None, bbox=None),
    "text": lambda a: a.update(bbox=list(map(str, a["bbox"])), area="480", iscrowd="False"),
    "flat polygon": lambda a: a.update(segmentation=a["segmentation"][0], bbox=[]),
    "stray line": lambda a: a.update(segmentation=[[1, 1, 2, 2], *a["segmentation"]]),
    "compressed RLE": lambda a: a.update(
        segmentation={"size": [48, 64], "counts": rle(a["segmentation"])["counts"].decode()}, bbox=None
    ),
    "nested keypoints": lambda a: a.update(keypoints=np.reshape(a["keypoints"], (3, 3)).tolist()),
}


@pytest.mark.parametrize("evaluator", EVALUATORS)
@pytest.mark.parametrize("kind", KINDS)
def test_perfect_results_score_one_whatever_the_quirks(kind, evaluator):
    for seed in range(30):
        draw, document = random.Random(seed), coco_document()
        results = own_results(document)
        for record in document["annotations"]:
            QUIRKS[draw.choice(list(QUIRKS))](record)
        for records in document.values():
            draw.shuffle(records)
        Path("truth.json").write_text(
            json.dumps(document, ensure_ascii=False, indent=1),
            draw.choice(["utf-8-sig", "utf-16", "cp1252"]),
            newline="\r\n",
        )
        truth = read_coco(Path("truth.json"), kind).annotations
        found = parse_results(results, "results", truth, kind)
        assert truth.classes == ["cat", "dog", "émeu"] and (truth.areas == 480).all()
        assert scoring.score(truth, found, kind, evaluator).per_class == pytest.approx(dict.fromkeys(truth.classes, 1))
        assert [(r["image_id"], r["category_id"]) for r in result_records(found, truth)] == [
            (r["image_id"], r["category_id"]) for r in results
        ]


@pytest.mark.parametrize("evaluator", EVALUATORS)
@pytest.mark.parametrize("kind", KINDS)
def test_noisy_results_score_as_in_plain_pycocotools(kind, evaluator):
    draw, document = random.Random(0), coco_document(12) | {"info": {}}
    results = []
    for record in own_results(document) * 2:
        shift = draw.gauss(0, 2.5)
        moved = rle([[value + shift for value in record["segmentation"][0]]])
        guess = {
            "bbox": [record["bbox"][0] + shift, *record["bbox"][1:]],
            "segm": {"size": [48, 64], "counts": moved["counts"].decode()},
            "keypoints": [value + shift / 2 for value in record["keypoints"]],
        }
        key = "segmentation" if kind == "segm" else kind
        results.append(
            {
                "image_id": record["image_id"],
                "category_id": record["category_id"],
                "score": round(draw.random(), 1),
                key: guess[kind],
            }
        )
    for record in document["annotations"]:
        record |= {
            "id": record["id"] + 1,
            "num_keypoints": 3,
            "iscrowd": int(record["id"] == 5),
            "area": 200 * record["id"] + 100,
        }
    ours = score(document, results, "--iou-type", kind, "--evaluator", evaluator, "--sigmas", "0.03,0.06,0.09")

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("truth.json")
        reference = COCOeval(truth, truth.loadRes("results.json"), kind)
        reference.params.kpt_oks_sigmas = np.array([0.03, 0.06, 0.09])
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    assert 0.05 < ours["AP"] < 0.95
    assert [-1 if value is None else value for value in ours.values()] == pytest.approx(
        reference.stats.tolist(), abs=1e-12
    )


@pytest.mark.parametrize("kind", KINDS)
def test_no_detections_score_zero_and_an_absent_size_is_null(kind):
    metrics = score(coco_document(), [], "--iou-type", kind)
    assert (metrics["AP"], metrics["APl"]) == (0, None)


def test_false_positives_on_an_empty_image_count():
    document = coco_document(1)
    results = own_results(document)
    document["images"].append({"id": "empty", "file_name": "e.png", "width": 64, "height": 48})
    assert score(document, results + [one | {"image_id": "empty", "score": 2} for one in results])[
        "AP"
    ] == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [float("nan"), 0, 1, 1]}, "finite"),
        ({"image_id": 9}, "image_id 9"),
        ({"category_id": 1}, "category_id 1"),
        ({"score": None}, "no score"),
    ],
)
def test_bad_results_are_refused(change, message):
    results = own_results(coco_document())
    results[2] |= change
    Path("results.json").write_text(json.dumps(results))
    text = refused("score", write_coco("truth.json"), "results.json")
    assert "results.json: result number 3" in text and message in text


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"image_id": 77}, "not among the images"),
        ("annotations", {"bbox": [1, 2, 3, 4, 5]}, "not 4 finite numbers"),
        ("annotations", {"iscrowd": 2}, "not 0 or 1"),
        ("annotations", {"segmentation": []}, "no mask"),
        ("annotations", {"segmentation": {"size": [48, 64], "counts": [5, 5]}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [64, 48], "counts": [3072]}}, "height and width"),
        ("annotations", {"segmentation": [[0, 0, 1e12, 0, 5, 5]]}, "finite coordinates"),
        ("images", {"id": 0}, "could mean either"),
        ("categories", {"id": 0}, "could mean either"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused(part, change, message):
    document = coco_document()
    document[part][1] |= change
    with pytest.raises(UserError, match=rf"file.json: .*\(number 2\).*{message}"):
        parse_coco(document, "file.json", "segm")


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x, y, w, h: [x / 64, y / 48, w / 64, h / 48], "between 0 and 1"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "x1, y1"),
    ],
)
def test_other_box_formats_are_refused(convert, message):
    document = coco_document()
    for record in document["annotations"]:
        record["bbox"] = convert(*record["bbox"])
    with pytest.raises(UserError, match=message):
        parse_coco(document, "file.json")


def test_any_wrong_value_is_read_or_refused_but_never_crashes():
    junk = [
        None,
        "",
        "x",
        -1,
        1e400,
        10**400,
        [],
        [[]],
        [None],
        {},
        {"a": 1},
        True,
        [1, "x", 3],
        float("nan"),
        [[1, 2], [3]],
    ]
    refusals = 0
    for seed in range(3000):
        draw, document = random.Random(seed), coco_document(2)
        record = draw.choice([document, *(draw.choice(records) for records in document.values())])
        for key in draw.sample(list(record), draw.randint(1, 2)):
            record[key] = copy.deepcopy(draw.choice(junk))
        try:
            assert np.isfinite(parse_coco(document, "file.json", draw.choice(KINDS)).annotations.boxes).all()
        except UserError as error:
            refusals += "file.json" in str(error)
    assert 1000 < refusals < 3000


def test_skipping_the_masks_of_a_file_changes_nothing_that_is_read():
    def outcome(read, *arguments):
        try:
            found = read(*arguments)
        except UserError as error:
            return str(error)
        return found.problems, found.counts, pickle.dumps(found.annotations)

    values = [None, "", "7", 0, 1, 0.1, 10**30, float("nan"), "\ud800", [], [1, 2, 3.3, 4], {"rotation": 9}]
    keys = [*coco_document()["annotations"][0], "attributes", "segments_info"]
    for seed, (key, value, kind) in enumerate(itertools.product(keys, values, ["bbox", "keypoints"])):
        document, file = coco_document(2), Path("file.json")
        document["annotations"][seed % 3][key] = value
        file.write_text(json.dumps(document))
        assert outcome(read_coco, file, kind) == outcome(parse_coco, json.loads(file.read_text()), file, kind)
    assert "segmentation" not in load_json(write_coco("plain.json"), masks=False)["annotations"][0]


def test_limits_and_syntax_errors(monkeypatch):
    for text, message in [
        ("[" * 200_000, "nested"),
        ('{"annotations": [{"segmentation": ' + "[" * 200_000, "nested"),
        ('{"images": [\n{"id": 1', "line 2.*cut short"),
        ("[]", "results file"),
    ]:
        Path("bad.json").write_text(text)
        with pytest.raises(UserError, match=message):
            read_coco(Path("bad.json"))
    monkeypatch.setattr("runner.coco.json_file.MAX_JSON_BYTES", 1)
    with pytest.raises(UserError, match="above the limit"):
        read_coco(Path("bad.json"))


def test_rle_counts_are_read_as_pycocotools_writes_them():
    for seed in range(20):
        bitmap = np.random.RandomState(seed).rand(40, 50) < [0.002, 0.5][seed % 2]
        runs = masks._runs(masks.encode(bitmap)["counts"])
        assert np.array_equal(np.repeat(np.arange(len(runs)) % 2, runs).reshape(50, 40).T, bitmap)
        assert np.array_equal(masks.decode(masks.checked({"size": [40, 50], "counts": runs}, 50, 40)), bitmap)


def test_confusion_counted_by_hand():
    document = coco_document(1)
    cat, _ = own_results(document)
    truth = parse_coco(document, "file").annotations
    found = parse_results(
        [cat | {"category_id": 90}, cat | {"score": 0.9}, cat | {"score": 0.1}], "results", truth, "bbox"
    )
    assert sorted(zip(*confusions(truth, found, 0.5), strict=True)) == [(0, 2), (1, 3), (3, 0)]


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_the_published_reference_figures(real_data, evaluator):
    root = real_data / "coco-eval-reference"
    expected = json.loads((root / "expected_stats.json").read_text())
    for kind in KINDS:
        case = expected[kind]
        metrics = cli(
            "score",
            root / case["ground_truth"],
            root / case["results"],
            "--iou-type",
            kind,
            "--evaluator",
            evaluator,
            "--json",
        ).json["metrics"]
        assert metrics == pytest.approx(dict(zip(case["names"], case["stats"], strict=True)), abs=1e-9)


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_real_exports(real_data, evaluator):
    root = real_data / "coco-exports"
    for name, case in json.loads((root / "expected.json").read_text()).items():
        read, document = read_coco(root / case["file"]), json.loads((root / case["file"]).read_text())
        assert (read.counts["images"], read.counts["annotations"], len(read.annotations.classes)) == (
            case["images"],
            case["annotations"],
            case["categories"],
        )
        results = own_results(document)
        for result in results:
            if "bbox" not in result:
                points = np.array([(x, y) for x, y, labelled in np.reshape(result["keypoints"], (-1, 3)) if labelled])
                result["bbox"] = [*points.min(0), *np.ptp(points, axis=0)]
        assert score(document, [r for r in results if min(r["bbox"][2:]) > 0], "--evaluator", evaluator)[
            "AP"
        ] == pytest.approx(1), name


@pytest.mark.parametrize(("kind", "key"), [("segm", "segmentation"), ("keypoints", "keypoints")])
def test_polygons_and_keypoints_in_fractions_of_the_image_are_refused(kind, key):
    document = coco_document()
    for record in document["annotations"]:
        record[key] = (np.array(record[key]) / 64).tolist()
    with pytest.raises(UserError, match="fractions of the image"):
        parse_coco(document, "truth", kind)


def test_a_rotated_box_is_reported():
    document = coco_document()
    document["annotations"][0]["attributes"] = {"rotation": 0.0}
    document["annotations"][1]["attributes"] = {"rotation": 35.5}
    (problem,) = parse_coco(document, "truth").problems
    assert "1 box(es) have a rotation" in problem.message and "annotation 1 " in problem.message


def test_boxes_that_fit_as_corners_are_read_if_their_areas_say_otherwise():
    document = coco_document()
    for record in document["annotations"]:
        record |= {"bbox": [30, 20, 60, 40], "area": 2400}
    read = parse_coco(document, "truth")
    assert read.annotations.boxes.tolist() == [[30, 20, 60, 40]] * 6 and "x1, y1" in read.problems[0].message
