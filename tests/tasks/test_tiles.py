"""Scenes are painted with one colour for each object, so the pixels themselves say what a tile shows."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco_mask

from benchmarks.panels import merged_ap
from runner.coco import masks
from runner.coco.annotations import Detections
from runner.coco.reading import parse_coco
from runner.data.datasets import View
from runner.data.preprocessing import Sizes
from runner.data.stores import DiskStore
from runner.loading.samplers import StreamSubsetSampler
from runner.packed import Names
from runner.tasks.detection import tiles
from runner.tasks.detection.review import draw_objects, review_of
from runner.tasks.detection.split import ObjectSplit
from runner.tasks.detection.stitching import stitch
from runner.tasks.detection.task import Detection
from runner.tasks.detection.tiling import fitting_tile
from support import TINY_DETECTOR, assert_same_run, cli, refused, train
from support.docs import blocks

# Small objects, some that touch, a long one, and one that is larger than a tile of 64 px.
SCENE = [[x, y, 14, 12] for x in range(3, 140, 19) for y in (5, 41, 58)]
SCENE += [[150, 10, 20, 30], [170, 10, 20, 30], [10, 84, 170, 6], [60, 100, 130, 84], [0, 170, 22, 22]]


def document_of(sizes, boxes, labels=None):
    """Gives every image the same objects."""
    objects = [
        {"image_id": image, "category_id": labels[n] if labels is not None else 0, "bbox": [x, y, w, h]}
        | {"segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]], "keypoints": [x + 2, y + 2, 2]}
        for image in range(len(sizes))
        for n, (x, y, w, h) in enumerate(np.asarray(boxes).tolist())
    ]
    return {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.png", "width": w, "height": h} for n, (w, h) in enumerate(sizes)],
        "annotations": [one | {"id": n, "area": 1, "iscrowd": 0} for n, one in enumerate(objects, 1)],
        "categories": [{"id": n, "name": f"kind{n}", "keypoints": ["corner"]} for n in range(2)],
    }


def paint(folder, document, blue=0):
    """An object's red is its number, and its green is full, which no blend with the background is."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for image in document["images"]:
        pixels = np.full((image["height"], image["width"], 3), (0, 0, blue + 9 * image["id"] + 1), np.uint8)
        own = [one["bbox"] for one in document["annotations"] if one["image_id"] == image["id"]]
        for number, (x, y, w, h) in enumerate(own, 1):
            pixels[y : y + h, x : x + w, :2] = 7 * number, 255
        Image.fromarray(pixels).save(Path(folder, image["file_name"]))
    Path(folder, "_annotations.coco.json").write_text(json.dumps(document))


def painted_split(sizes, boxes, iou_type="bbox"):
    paint("scene", document := document_of(sizes, boxes))
    store = DiskStore(Path("scene"), Names([image["file_name"] for image in document["images"]]))
    return ObjectSplit(parse_coco(document, "scene", iou_type).annotations, store)


def dataset_of(split, size=64, tile=64, **options):
    return split.dataset(View(split.preprocessing(Sizes(size, tile=tile)), **options))


def shown_in(pixels):
    """Returns the mask and the box of each object in a uint8 picture, by its number."""
    red, green, _ = np.asarray(pixels)
    found = {}
    for value in np.unique(red[(green == 255) & (red % 7 == 0)]):
        ys, xs = np.nonzero(mask := (red == value) & (green == 255))
        found[value // 7] = mask, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    return found


class Perfect(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.detections_per_img, self.most_at_once = torch.nn.Parameter(torch.ones(())), 100, 0

    def forward(self, images, targets=None):
        self.most_at_once = max(self.most_at_once, len(images))
        return {"loss": self.weight**2} if targets else list(map(self.found, images))

    def found(self, image):
        shown = shown_in((image * 255).round().byte()).values()
        boxes = torch.tensor(np.reshape([box for _, box in shown], (-1, 4))).float()
        bitmaps = torch.tensor(np.reshape([mask for mask, _ in shown], (-1, 1, *image.shape[1:]))).float()
        is_corner = (boxes[:, :2] > 0).all(dim=1, keepdim=True)
        points = torch.cat([boxes[:, :2] + 2, is_corner], dim=1)[:, None]
        ones = torch.ones(len(boxes))
        return {"boxes": boxes, "scores": ones, "labels": ones.long(), "masks": bitmaps, "keypoints": points}


def sorted_boxes(boxes):
    return np.array(sorted(np.round(boxes).tolist()))


@pytest.mark.parametrize(("tile", "across"), [(100, (4, 30)), (100, (20, 70)), (150, (30, 60)), (64, (10, 200))])
def test_perfect_tiles_of_crowded_scenes_merge_to_the_whole_image(tile, across):
    random = np.random.RandomState(tile + across[0])
    extents = random.uniform(*across, (110, 2))
    boxes = np.hstack([random.uniform(0, 1, extents.shape) * ([500, 400] - extents), extents])
    assert merged_ap(document_of([(500, 400)], boxes, random.randint(2, size=110).tolist()), tile) >= 0.99


def test_perfect_tiles_of_a_regular_grid_merge_to_the_whole_image():
    touching = [[x, y, 25, 25] for x in range(0, 325, 25) for y in range(0, 175, 25)]  # Their edges lie on the seams.
    assert merged_ap(document_of([(325, 175)], touching), 100) >= 0.99


def test_inexact_boxes_merge_and_a_misread_sliver_goes():
    views, sides = np.array([[0, 0, 100, 100], [75, 0, 175, 100]], float), np.array([100, 100])
    found = [
        ([60, 10, 92, 40], 0.9, 0, 0),
        ([76, 12, 93, 39], 0.95, 0, 1),  # the part of it that the other tile shows
        ([75, 11, 90, 41], 0.8, 1, 1),  # that part again, taken for another class
        ([50, 60, 99, 80], 0.7, 0, 0),
        ([75, 62, 130, 83], 0.6, 0, 1),  # Neither tile shows this object whole.
        ([160, 85, 175, 100], 0.5, 0, 1),  # The image's edge is no seam.
    ]
    merged = stitch(*map(np.array, zip(*found, strict=True)), views, sides)
    assert merged.boxes.tolist() == [[60, 10, 92, 40], [50, 60, 130, 83], [160, 85, 175, 100]]
    assert merged.scores.tolist() == [0.9, 0.7, 0.5]
    found[-1] = (found[-1][0], 0.4, 0, 1)
    assert stitch(*map(np.array, zip(*found, strict=True)), views, sides, limit=1).scores.tolist() == [0.9, 0.7]


@pytest.mark.parametrize("iou_type", ["segm", "keypoints"])
def test_boxes_masks_and_keypoints_are_those_of_the_whole_image(iou_type, monkeypatch):
    monkeypatch.setattr(tiles, "_MOST_SENT", 0 if iou_type == "segm" else 2**25)
    dataset, task, model = dataset_of(painted_split([(200, 192)], SCENE)), Detection(iou_type, "auto", 0, 3), Perfect()
    (found,) = task.predict(model, dataset.finish(task.collate([dataset[0]])))
    assert sorted_boxes(found.boxes).tolist() == sorted(SCENE) and model.most_at_once <= 4
    for row, (x, y, w, h) in enumerate(found.boxes.round().astype(int).tolist()):
        if iou_type == "segm":
            assert (coco_mask.area(found.masks[row]), *coco_mask.toBbox(found.masks[row])) == (w * h, x, y, w, h)
        else:
            assert found.keypoints[row, 0, :2] == pytest.approx([x + 2, y + 2], abs=1)


def test_an_object_that_no_tile_recognises_is_found_in_a_coarser_view():
    class WholeOnly(Perfect):
        def found(self, image):
            found = super().found(image)
            whole = ((found["boxes"] > 0) & (found["boxes"] < 64)).all(dim=1)
            return {name: value[whole] for name, value in found.items()}

    dataset, task = dataset_of(painted_split([(700, 300)], [[210, 100, 100, 90]])), Detection("bbox", "auto", 0)
    (found,) = task.predict(WholeOnly(), dataset.finish(task.collate([dataset[0]])))
    assert found.boxes == pytest.approx(np.array([[210, 100, 100, 90]]), abs=12)


def test_masks_are_placed_and_sampled_as_whole_bitmaps_would_be():
    random = np.random.RandomState(0)
    for _ in range(100):
        part, whole = random.rand(*random.randint(1, 6, 2)) < 0.7, np.zeros((5, 7), np.uint8, "F")
        top, left = (random.randint(side - own + 1) for side, own in zip(whole.shape, part.shape, strict=True))
        whole[top : top + len(part), left : left + part.shape[1]] = part
        rle = masks.encode_at(part, left, top, 7, 5)
        assert rle["counts"] == coco_mask.encode(whole)["counts"].decode()
        assert (masks.sampled(rle, np.arange(9), np.arange(6)) == np.pad(whole, [(0, 1), (0, 2)])).all()


@pytest.mark.parametrize(("iou_type", "tile"), [("segm", 64), ("keypoints", 96), ("bbox", 40)])
def test_a_training_tile_is_labelled_with_what_it_shows(iou_type, tile):
    boxes = [[x, y, 24, 20] for x in range(3, 170, 31) for y in (5, 41, 78)]
    options = {"training": True, "augment": "basic", "flip": True, "scale_range": (0.8, 1.2), "cache_mb": 1}
    dataset = dataset_of(painted_split([(200, 110)], boxes, iou_type), tile=tile, **options)
    torch.manual_seed(0)
    cut = 0
    for index in range(len(dataset) - 1):  # The last shows the whole image.
        pixels, target = dataset[index]
        shown, labelled = shown_in(pixels).values(), target["boxes"].numpy()
        assert pixels.shape == (3, 64, 64)
        for row, box in enumerate(labelled):
            ((mask, _),) = [one for one in shown if np.abs(one[1] - box).max() <= 2.5]
            cut += np.prod(box[2:] - box[:2]) < 0.6 * 480 * (64 / tile) ** 2
            if iou_type == "segm":
                assert target["masks"][row][mask].all() and target["masks"][row].sum() <= mask.sum() + 100
            if iou_type == "keypoints":
                x, y, visible = target["keypoints"][row, 0].tolist()
                assert abs(x - box[0]) + abs(y - box[1]) < 4 if visible else min(box[:2]) == 0
        half_shown = sum(mask.sum() > 0.5 * 480 * (64 / tile) ** 2 for mask, _ in shown)
        assert half_shown <= len(labelled)
    assert cut


def test_an_epoch_covers_sparse_images_of_any_size_and_decodes_each_once(monkeypatch):
    split, decoded = painted_split([(640, 400), (40, 30), (130, 64)], [[20, 10, 12, 12]]), []
    pixels = ObjectSplit.pixels

    def with_places(self, index, at_least=None):
        decoded.append(index)
        image = pixels(self, index)
        ys, xs = np.indices(image.shape[1:]) // 8
        return torch.stack([torch.tensor(xs + 1), torch.tensor(ys), image[2].long()]).byte()

    monkeypatch.setattr(ObjectSplit, "pixels", with_places)
    dataset, samples = (
        dataset_of(split, training=True, cache_mb=0.735, cache_disk=0.1),
        split.training_samples(Sizes(tile=64)),
    )
    items = [dataset[index] for index in range(len(dataset))]
    assert sorted(decoded) == [0, 1, 2]  # The memory holds only the first.
    seen = {tuple(cell) for tile, _ in items[:70] for cell in tile[:2].flatten(1).T[::3].tolist()}
    assert len(seen) == 80 * 50 and 74 <= len(items) <= 1.6 * 74
    filled = [len(target["boxes"]) > 0 for _, target in items]
    assert 0.3 < np.mean(filled) < 0.4 and all(np.array(filled)[[bool(own) for own in samples.labels()]][-30:])
    small, target = items[samples.images.tolist().index(1)]
    assert target["boxes"].tolist() == [[20, 10, 32, 22]] and not small[:, 30:].any() and not small[..., 40:].any()
    subset = StreamSubsetSampler(len(items), 0, 0.5, 2, 0, samples.images).order(0)
    assert len(chosen := set(samples.images[subset])) == 2 and len(subset) == np.isin(samples.images, [*chosen]).sum()


@pytest.mark.parametrize(
    ("size", "sides", "labels", "tile"),
    [
        ((640, 480), [100] * 90 + [40] * 30, None, None),
        ((2560, 2560), [32] * 50, None, 416),  # The objects then have 24 px.
        ((3200, 2400), [100] * 900 + [48] * 30, [0] * 900 + [1] * 30, 640),  # A rare class counts as much as any.
        ((3200, 2400), [400] * 50 + [3], [0] * 50 + [1], None),  # One stray box does not.
        ((4000, 3000), [20] * 200 + [2000] * 5, None, 320),
        ((4000, 3000), [3] * 50, None, 160),
        ((300, 300), [6] * 50, None, None),  # Nothing shrinks these, so the cure is a larger image_size.
        ((4000, 3000), [], None, None),
    ],
)
def test_auto_follows_the_small_objects(size, sides, labels, tile):
    document = document_of([size], [[n, n, side, side] for n, side in enumerate(sides)], labels)
    split = ObjectSplit(parse_coco(document, "set").annotations)
    whole = split.preprocessing(Sizes(320))
    assert fitting_tile(split.annotations, whole) == tile
    if tile:
        near, far = (split.preprocessing(Sizes(320, tile=side)) for side in (tile + 16, 3 * tile))
        assert [fitting_tile(split.annotations, whole, before) for before in (near, far)] == [tile + 16, tile]


def write_set(boxes, size):
    for blue, split in enumerate(["train", "val"]):
        paint(f"set/{split}", document_of([size], np.add(boxes, [blue, 0, 0, 0])), 100 * blue)
    return "logger=none", "data=coco", "data.root=set", "data.near_copies=false", "task.pictures=0"


def test_a_run_tiles_by_itself_and_scores_whole_images(monkeypatch):
    monkeypatch.setitem(sys.modules, "scenes", sys.modules[__name__])
    boxes = [[x, y, 18, 18] for x in range(3, 180, 29) for y in (5, 55, 105)]
    base = (*write_set(boxes, (256, 192)), "~model", "+model._target_=scenes.Perfect", "data.image_size=64")
    run = train("trainer.epochs=1", "data.batch_size=1", base=base)
    assert run.checkpoint()["config"]["data"]["tile"] == 64 and "data.tile" in run.meta["resolved"]
    assert "tiles of 64 px" in run.text and "Warning" not in run.text
    assert run.summary["step"] == 4 * 3 + 1 and run.column("val/bbox_AP") == pytest.approx([1])
    (found,) = cli("predict", run.path, "set/train/0.png", "--trust", "--json").json
    assert sorted_boxes([one["bbox"] for one in found["detections"]]).tolist() == sorted(boxes)
    cli("predict", run.path, "set/train/0.png", "--trust", "--format", "labelme", "--out", "labels")
    (file,) = Path("labels").rglob("0.json")
    corners = (shape["points"] for shape in json.loads(file.read_text())["shapes"])
    assert sorted_boxes([[x1, y1, x2 - x1, y2 - y1] for (x1, y1), (x2, y2) in corners]).tolist() == sorted(boxes)
    untiled = train("trainer.max_steps=1", "data.batch_size=1", "data.tile=none", base=base, name="untiled")
    arms = cli("compare", run.path, untiled.path, "--on", "set", "--trust", "--json").json["arms"]
    whole = cli("eval", run.path, "data.tile=none", "--trust", "--json").json
    assert whole["metrics"]["val/bbox_AP"] < 0.5
    assert sorted(arm["mean"] for arm in arms) == pytest.approx([whole["metrics"]["val/bbox_AP"], 1])
    assert "data.tile" in refused(*base, "name=run", "data.batch_size=1", "data.tile=96", "allow_changes=true")


def test_a_tiled_run_resumes_exactly_with_other_workers_and_another_cache():
    base = (*TINY_DETECTOR, "data.train_images=2", "data.val_images=1", "data.tile=112", "trainer.max_steps=3")
    base += ("sampler=balanced", "data.augment=strong", "task.pictures=0")
    train("trainer.stop_after_steps=1", "data.workers=1", "data.cache_mb=0", base=base)
    assert_same_run(train("data.workers=1", base=base), train("data.workers=0", base=base, name="whole"))


def test_the_limit_of_an_image_is_not_that_of_each_tile():
    def limit(boxes):
        split, model = ObjectSplit(parse_coco(document_of([(2000, 2000)], boxes), "set").annotations), Perfect()
        Detection("bbox", "auto", 0, 600).adapt_model(model, split.preprocessing(Sizes(64, tile=200)))
        return model.detections_per_img

    spread, packed = ([[gap * (n % 20), gap * (n // 20), 8, 8] for n in range(400)] for gap in (100, 9))
    assert (limit(spread), limit(packed)) == (100, 600)


def test_the_manuals_code_finds_the_objects_of_a_whole_image(monkeypatch):
    def run(names, given):
        boxes = np.reshape([box for _, box in shown_in(given["image"].transpose(2, 0, 1)).values()], (-1, 4))
        return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), np.ones(len(boxes)), np.zeros(len(boxes), int)

    metadata = {"classes": ["a"], "threshold": 0.5, "preprocessing": {"size": 64, "tile": 64, "tile_overlap": 0.25}}
    described = SimpleNamespace(custom_metadata_map={key: json.dumps(value) for key, value in metadata.items()})
    session = SimpleNamespace(run=run, get_modelmeta=lambda: described)
    monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace(InferenceSession=lambda file: session))
    paint(".", document_of([(200, 192)], SCENE))
    (code,) = (text for language, text in blocks("docs/tiles.md") if language == "python")
    exec(re.sub(r"photo\.jpg", "0.png", code), names := {})
    found = [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in (one["box"] for one in names["objects"])]
    assert sorted_boxes(found).tolist() == sorted(SCENE)


def test_the_table_of_classes_counts_at_the_runs_threshold():
    boxes = [[20 * n, 0, 10, 10] for n in range(4)]
    split = ObjectSplit(parse_coco(document_of([(100, 100)], boxes, [0, 0, 0, 1]), "set").annotations)
    # The first class has a loose hit, a false box, and a hit below the threshold. The second is missed.
    corners = torch.tensor([[0, 0, 10, 14], [0, 50, 10, 60], [20, 0, 30, 10]]).float()
    output = {"boxes": corners, "scores": torch.tensor([0.9, 0.8, 0.2]), "labels": torch.ones(3).long()}
    task = Detection("bbox", "pycocotools", 0).calibrated({"threshold": 0.5})
    found = [task.predict(lambda _: [output], ([torch.zeros(3, 100, 100)], [{"index": 0, "size": (100, 100)}]))]
    rows = task.class_rows(found, SimpleNamespace(split=split), {"classes": split.classes, "scores": {}})
    figures = [(row["bbox_AP50"], row["precision"], row["recall"]) for row in rows]
    assert figures == [pytest.approx(((34 + 33 * 2 / 3) / 101, 1 / 2, 1 / 3)), (0, None, 0)]


def test_a_class_sheet_shows_each_object_from_close_up():
    split = painted_split([(1500, 1000)], [[700, 500, 12, 12], [1488, 0, 12, 12]])
    crops, total = Detection("bbox", "auto", 0).draw_class(split, 0, [0], 32)
    assert total.startswith("2 objects")
    for number, (picture, caption) in enumerate(crops, 1):
        mask, _ = shown_in(np.asarray(picture).transpose(2, 0, 1))[number]
        assert 0.15 < mask.mean() < 0.3 and "0.png" in caption


@pytest.mark.parametrize("shrunk", [1, 2])
def test_the_page_shows_a_close_up_of_tiny_missed_objects(shrunk):
    boxes = [[100, 100, 20, 20], [2900, 1500, 20, 20], [3000, 1600, 20, 20]]
    truth = parse_coco(document_of([(3200, 2400)], boxes), "scene").annotations
    image = torch.zeros(3, 2400, 3200, dtype=torch.uint8)
    for x, y, w, h in boxes:
        image[2, y : y + h, x : x + w] = 255
    nothing = Detections(images=np.zeros(0, int), labels=np.zeros(0, int), scores=np.zeros(0), boxes=np.zeros((0, 4)))
    pixels = np.asarray(review_of(truth, nothing, 0.5).draw(0, image[:, ::shrunk, ::shrunk]))
    blue = (pixels == (0, 0, 255)).all(axis=2)
    rows, columns = np.nonzero(blue)
    # The two objects that lie together have 24 px, less their outlines, and each outline is around its object.
    assert 2 * 16**2 <= blue.sum() <= 2 * 24**2
    for row, column, step in [(rows.min() + 8, columns.min(), -1), (rows.max() - 8, columns.max(), 1)]:
        assert [255, 201, 51] in pixels[row, column : column + 5 * step : step].tolist()


def test_a_drawing_does_not_bury_small_objects():
    found = {"label": "car", "score": 0.9, "bbox": [2000, 1000, 20, 20]}
    pixels = np.asarray(draw_objects(torch.zeros(3, 2400, 3200, dtype=torch.uint8), [found])).any(axis=2)
    assert pixels.shape == (2400, 3200) and pixels[1010, 2000] and not pixels[1003:1018, 2003:2018].any()
    assert np.nonzero(pixels)[0].min() > 1000 - 20  # The caption is lower than the object is.
