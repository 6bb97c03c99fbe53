"""Generates a detection set of coloured shapes on noise, with boxes, masks and keypoints."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from runner.coco.annotations import Annotations
from runner.coco.reading import parse_coco
from runner.data.splits import Source, Split
from runner.seeds import numpy_stream
from runner.tasks.detection.split import ObjectSplit

_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_OUTLINES = {  # inside the unit square
    "rectangle": np.array([[0, 0], [1, 0], [1, 1], [0, 1]]),
    "ellipse": np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) / 2 + 0.5,
    "triangle": np.array([[0.5, 0], [1, 1], [0, 1]]),
}
_KEYPOINTS = {"top": (0.5, 0.1), "left": (0.2, 0.8), "right": (0.8, 0.8)}


def shapes(train_images: int, val_images: int, test_images: int, iou_type: str) -> Source:
    splits: dict[str, Split] = {}
    for split, count in [("train", train_images), ("val", val_images), ("test", test_images)]:
        if count:
            annotations = parse_coco(_document(split, count), "shapes", iou_type).annotations
            splits[split] = ShapeSplit(annotations, drawn=annotations)
    return Source(splits)


@dataclass
class ShapeSplit(ObjectSplit):
    drawn: Annotations = field(kw_only=True)  # every image as it was generated, whatever becomes of its labels

    def name(self, index: int) -> str:
        return self.annotations.files[index]

    def pixels(self, index: int, at_least: int | None = None) -> torch.Tensor:
        width, height = self.stated_size(index)
        random = numpy_stream("shape colours", self.name(index))
        picture = Image.fromarray(random.randint(0, 70, (height, width, 3), dtype=np.uint8))
        drawn, (_, _, number) = self.drawn, self.name(index).partition("/")
        for row in drawn.objects(int(number)):
            box, outline = drawn.boxes[row], _OUTLINES[drawn.classes[drawn.labels[row]]]
            ImageDraw.Draw(picture).polygon(
                (box[:2] + outline * box[2:]).reshape(-1).tolist(), tuple(random.randint(110, 256, 3).tolist())
            )
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def _document(split: str, count: int) -> dict[str, Any]:
    images, objects = [], []
    for index in range(count):
        random = numpy_stream("shapes", split, index)
        width, height = [(128, 128), (160, 128), (128, 160)][random.randint(3)]
        images.append({"id": index, "file_name": f"{split}/{index}", "width": width, "height": height})
        cell = np.array([width, height]) / 2  # A quarter has one shape at most, so none hides another.
        quarters = random.permutation(4)
        shape_count = 0 if index % 8 == 7 else random.randint(1, 4)
        for quarter in quarters[:shape_count]:
            extent = cell * random.uniform(0.5, 0.95, 2)
            corner = cell * divmod(quarter, 2) + (cell - extent) * random.random_sample(2)
            kind = random.randint(len(_OUTLINES))
            objects.append(
                {
                    "image_id": index,
                    "category_id": kind,
                    "bbox": [*corner, *extent],
                    "segmentation": [(corner + list(_OUTLINES.values())[kind] * extent).reshape(-1).tolist()],
                    "keypoints": [value for point in _KEYPOINTS.values() for value in (*(corner + point * extent), 2)],
                }
            )
    skeleton = {"keypoints": list(_KEYPOINTS), "skeleton": [[1, 2], [1, 3]]}
    return {
        "images": images,
        "annotations": objects,
        "categories": [{"id": i, "name": name} | skeleton for i, name in enumerate(_OUTLINES)],
    }
