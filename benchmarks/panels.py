"""Pastes a COCO set's images into large panels, whose objects are small, and checks the merging of tiles on them.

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

from runner.tasks.detection.stitching import stitch
from runner.tasks.detection.tiling import windows_of

Document = dict[str, Any]


def write_panels(document: Document, images: Path, out: Path, split: str, across: int) -> Document:
    """Writes the panels of one split and their labels. The last panel is black where no image is left."""
    width, height = (max(image[side] for image in document["images"]) for side in ("width", "height"))
    panels, places = [], {}
    for number, first in enumerate(range(0, len(document["images"]), across**2), 1):
        panel = Image.new("RGB", (across * width, across * height))
        for place, image in enumerate(document["images"][first : first + across**2]):
            corner = place % across * width, place // across * height
            places[image["id"]] = number, corner
            panel.paste(Image.open(images / image["file_name"]), corner)
        panels.append(
            {"id": number, "file_name": f"{split}-{number}.jpg", "width": panel.width, "height": panel.height}
        )
        panel.save(out / "images" / panels[-1]["file_name"], quality=95)
    objects = []
    for number, own in enumerate(document["annotations"], 1):
        (image, (left, top)), (x, y, w, h) = places[own["image_id"]], own["bbox"]
        moved = {"id": number, "image_id": image, "bbox": [x + left, y + top, w, h], "area": w * h}
        objects.append(moved | {"category_id": own["category_id"], "iscrowd": own.get("iscrowd", 0)})
    result = {"info": {}, "images": panels, "annotations": objects, "categories": document["categories"]}
    (out / f"{split}.json").write_text(json.dumps(result))
    return result


def merged_ap(document: Document, tile: int) -> float:
    """Returns pycocotools' AP of the merged tiles, if each tile finds just what it shows of every object."""
    document = document | {"annotations": [own for own in document["annotations"] if min(own["bbox"][2:]) > 0]}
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
    parser.add_argument("source", type=Path, help="a folder with images/, and train.json, val.json or test.json")
    parser.add_argument("out", type=Path, help="a new folder for the panels")
    parser.add_argument("--across", type=int, default=5, help="the images along each side of a panel")
    parser.add_argument("--tiles", type=int, nargs="*", default=[256, 512, 1024], help="the sides to check")
    args = parser.parse_args()
    (args.out / "images").mkdir(parents=True)
    for split in ("train", "val", "test"):
        if (file := args.source / f"{split}.json").exists():
            panels = write_panels(json.loads(file.read_text()), args.source / "images", args.out, split, args.across)
            scores = ", ".join(f"{merged_ap(panels, tile):.4f} at {tile} px" for tile in args.tiles)
            print(f"{split}: {len(panels['images'])} panels. AP of perfect tiles, merged: {scores}")


if __name__ == "__main__":
    main()
