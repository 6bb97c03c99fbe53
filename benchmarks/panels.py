"""Pastes a set's images into large panels, whose objects are small, and checks the merging of tiles on them.

python -m benchmarks.panels bccd bccd-panels
"""

import argparse
import contextlib
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from runner.config.compose import Composer
from runner.errors import UserError
from runner.jobs.single import make_job
from runner.setup.data import read_source
from runner.tasks.detection.split import ObjectSplit
from runner.tasks.detection.stitching import stitch
from runner.tasks.detection.tiling import windows_of

Document = dict[str, Any]


def write_panels(split: ObjectSplit, out: Path, name: str, across: int) -> Document:
    """Writes the panels of one split and their labels. The last panel is black where no image is left."""
    truth, panels, objects = split.annotations, [], list[dict[str, Any]]()
    width, height = truth.sizes.max(axis=0).tolist()
    for number, first in enumerate(range(0, len(split), across**2), 1):
        panel, file = Image.new("RGB", (across * width, across * height)), f"{name}-{number}.jpg"
        for place, image in enumerate(range(len(split))[first : first + across**2]):
            left, top = place % across * width, place // across * height
            panel.paste(Image.fromarray(split.pixels(image).permute(1, 2, 0).numpy()), (left, top))
            for row in truth.objects(image):
                x, y, w, h = truth.boxes[row].tolist()
                moved = {"id": len(objects) + 1, "image_id": number, "bbox": [x + left, y + top, w, h], "area": w * h}
                objects.append(moved | {"category_id": int(truth.labels[row]) + 1, "iscrowd": int(truth.crowd[row])})
        panels.append({"id": number, "file_name": file, "width": panel.width, "height": panel.height})
        panel.save(out / "images" / file, quality=95)
    categories = [{"id": number, "name": label} for number, label in enumerate(truth.classes, 1)]
    document = {"info": {}, "images": panels, "annotations": objects, "categories": categories}
    (out / f"{name}.json").write_text(json.dumps(document))
    return document


def merged_ap(document: Document, tile: int) -> float:
    """Returns pycocotools' AP of the merged tiles, if each tile finds just what it shows of every object."""
    results = []
    for image in document["images"]:
        objects = [own for own in document["annotations"] if own["image_id"] == image["id"]]
        boxes, labels = np.reshape([own["bbox"] for own in objects], (-1, 4)), [own["category_id"] for own in objects]
        windows = windows_of(image["width"], image["height"], tile)
        ends = np.minimum(windows[:, :2] + windows[:, 2:], [image["width"], image["height"]])
        views = np.hstack([windows[:, :2], ends]).astype(float)
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
        parts = corners.clip(views[:, None, [0, 1, 0, 1]], views[:, None, [2, 3, 2, 3]])
        tiles, rows = np.nonzero((parts[..., 2:] > parts[..., :2]).all(axis=2))
        merged = stitch(parts[tiles, rows], np.ones(len(rows)), np.take(labels, rows), tiles, views, windows[:, 2])
        for (x1, y1, x2, y2), own in zip(merged.boxes.tolist(), merged.parts, strict=True):
            found = {"category_id": labels[rows[own[0]]], "bbox": [x1, y1, x2 - x1, y2 - y1], "score": 1}
            results.append(found | {"image_id": image["id"]})
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = document  # type: ignore[assignment]
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")  # type: ignore[arg-type]
        evaluation.params.maxDets, evaluation.params.areaRng = [len(results)], evaluation.params.areaRng[:1]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return float(precision[precision > -1].mean())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.panels", description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a set with boxes, in any format that the runner reads")
    parser.add_argument("out", type=Path, help="a new folder for the panels")
    parser.add_argument("--across", type=int, default=5, help="the images along each side of a panel")
    parser.add_argument("--tiles", type=int, nargs="*", default=[256, 512, 1024], help="the sides to check")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists already.")
    composer, lines = Composer([]), ["data=coco", f"data.root={args.source}"]
    try:
        source = read_source(make_job(composer, composer.compose(lines), lines).config)
    except UserError as error:
        parser.error(str(error))
    (args.out / "images").mkdir(parents=True)
    for name, split in source.splits.items():
        assert isinstance(split, ObjectSplit)
        panels = write_panels(split, args.out, name, args.across)
        scores = ", ".join(f"{merged_ap(panels, tile):.4f} at {tile} px" for tile in args.tiles)
        print(f"{name}: {len(panels['images'])} panels. AP of perfect tiles, merged: {scores}")


if __name__ == "__main__":
    main()
