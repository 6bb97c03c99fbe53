"""Writes one generated set in each label format. It imports nothing of the runner, so tests use it as their answer."""

import io
import json
import random
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

from PIL import Image

CLASSES = ["big dog", "cat", "émeu"]
SIDE = 32


@dataclass(frozen=True)
class Sample:
    number: int
    split: str
    stem: str  # with its folder, if the set has several
    label: str
    boxes: list[tuple[str, int, int, int, int]]  # the class, x, y, width and height

    @property
    def name(self) -> str:
        return f"{self.stem}.png"

    @property
    def content(self) -> bytes:
        """Returns a PNG file that holds the sample's number as a comment, so that no two are the same."""
        text = b"tEXtnumber\0%d" % self.number
        chunk = (len(text) - 4).to_bytes(4, "big") + text + zlib.crc32(text).to_bytes(4, "big")
        return _blank()[:-12] + chunk + _blank()[-12:]


@cache
def _blank() -> bytes:
    Image.new("L", (SIDE, SIDE)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def generated(count: int, folders: int = 1, seed: int = 0, boxes: int = 2) -> list[Sample]:
    """Several `folders` are clips whose frames all have the same names. The first samples have no boxes."""
    draw, samples = random.Random(seed), []
    for number in range(count):
        place, places = (number, count) if folders == 1 else (number * folders // count, folders)
        split = "train" if place < 0.92 * places else "val" if place < 0.96 * places else "test"
        stem = f"Ä {number:06}" if folders == 1 else f"clip_{place:04}/Ä {number - place * count // folders:04}"
        object_count = boxes if number > 7 else 0
        objects = [
            (draw.choice(CLASSES), 2 * index, draw.randint(0, 15), draw.randint(2, 16), draw.randint(2, 16))
            for index in range(object_count)
        ]
        samples.append(Sample(number, split, stem, draw.choice(CLASSES), objects))
    return samples


def _put(file: Path, content: str | bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def _lines(file: Path, lines: Iterable[str]) -> None:
    _put(file, "".join(f"{line}\n" for line in lines))


def _images(folder: Path, samples: Iterable[Sample]) -> None:
    for sample in samples:
        _put(folder / sample.name, sample.content)


def _splits(samples: list[Sample]) -> Iterator[tuple[str, list[Sample]]]:
    return ((split, list(own)) for split, own in groupby(samples, lambda sample: sample.split))


def class_folders(root: Path, samples: list[Sample]) -> None:
    for sample in samples:
        _put(root / sample.split / sample.label / sample.name, sample.content)


def table(root: Path, samples: list[Sample]) -> None:
    _images(root, samples)
    _lines(root / "labels.csv", ["file,label,split", *(f"{s.name},{s.label},{s.split}" for s in samples)])


def lists(root: Path, samples: list[Sample]) -> None:
    """Writes Caffe's lists, with the paths of another machine."""
    _images(root / "frames", samples)
    for split, own in _splits(samples):
        _lines(root / f"{split}.txt", (f"/mnt/old/frames/{s.name} {s.label}" for s in own))


def one_hot(root: Path, samples: list[Sample], classes: list[str] = CLASSES) -> None:
    """Writes Roboflow's tables."""
    for split, own in _splits(samples):
        _images(root / split, own)
        rows = (", ".join([s.name, *("1" if s.label == name else "0" for name in classes)]) for s in own)
        _lines(root / split / "_classes.csv", [", ".join(["filename", *classes]), *rows])


def json_lines(root: Path, samples: list[Sample]) -> None:
    for split, own in _splits(samples):
        _images(root / split, own)
        _lines(root / split / "metadata.jsonl", (json.dumps({"file_name": s.name, "label": s.label}) for s in own))


def webdataset(root: Path, samples: list[Sample]) -> None:
    root.mkdir(parents=True, exist_ok=True)
    for (split, shard), own in groupby(samples, lambda sample: (sample.split, sample.number // 400)):
        with tarfile.open(root / f"{split}-{shard:04}.tar", "w") as tar:
            for sample in own:
                for name, content in [(sample.name, sample.content), (f"{sample.stem}.cls", sample.label.encode())]:
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


def parquet(root: Path, samples: list[Sample]) -> None:
    import pyarrow
    import pyarrow.parquet

    root.mkdir(parents=True, exist_ok=True)
    for split, own in _splits(samples):
        columns = {"image": [{"bytes": s.content} for s in own], "label": [s.label for s in own]}
        pyarrow.parquet.write_table(pyarrow.table(columns), root / f"{split}.parquet", row_group_size=100)


def coco(root: Path, samples: list[Sample]) -> None:
    for split, own in _splits(samples):
        _images(root / f"{split}2017", own)
        document = {
            "images": [{"id": s.number, "file_name": s.name, "width": SIDE, "height": SIDE} for s in own],
            "annotations": [
                {"image_id": s.number, "category_id": CLASSES.index(label), "bbox": box}
                for s in own
                for label, *box in s.boxes
            ],
            "categories": [{"id": index, "name": name} for index, name in enumerate(CLASSES)],
        }
        _put(root / f"annotations/instances_{split}2017.json", json.dumps(document))


def _yolo_lines(sample: Sample) -> Iterator[str]:
    for label, x, y, width, height in sample.boxes:
        values = (x + width / 2, y + height / 2, width, height)
        yield " ".join([str(CLASSES.index(label)), *(str(value / SIDE) for value in values)])


def yolo(root: Path, samples: list[Sample]) -> None:
    for sample in samples:
        _put(root / "images" / sample.split / sample.name, sample.content)
        _lines(root / "labels" / sample.split / f"{sample.stem}.txt", _yolo_lines(sample))
    _lines(root / "data.yaml", [*(f"{split}: images/{split}" for split, _ in _splits(samples)), f"names: {CLASSES}"])


def darknet(root: Path, samples: list[Sample]) -> None:
    """Writes one folder with the images, their labels, the lists and the names."""
    _images(root, samples)
    for sample in samples:
        _lines(root / f"{sample.stem}.txt", _yolo_lines(sample))
    for split, own in _splits(samples):
        _lines(root / f"{split}.txt", (sample.name for sample in own))
    _lines(root / "classes.txt", CLASSES)


def voc(root: Path, samples: list[Sample]) -> None:
    _images(root / "JPEGImages", samples)
    for sample in samples:
        objects = "".join(
            f"<object><name>{label}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + width}</xmax>"
            f"<ymax>{y + height}</ymax></bndbox></object>"
            for label, x, y, width, height in sample.boxes
        )
        size = f"<size><width>{SIDE}</width><height>{SIDE}</height></size>"
        _put(root / f"Annotations/{sample.stem}.xml", f"<annotation>{size}{objects}</annotation>")
    for split, own in _splits(samples):
        _lines(root / f"ImageSets/Main/{split}.txt", (sample.stem for sample in own))


def labelme(root: Path, samples: list[Sample]) -> None:
    for sample in samples:
        _put(root / sample.split / sample.name, sample.content)
        shapes = [
            {"label": label, "shape_type": "rectangle", "points": [[x, y], [x + width, y + height]]}
            for label, x, y, width, height in sample.boxes
        ]
        document = {"shapes": shapes, "imageData": None, "imageWidth": SIDE, "imageHeight": SIDE}
        _put(root / sample.split / f"{sample.stem}.json", json.dumps(document))


def box_table(root: Path, samples: list[Sample]) -> None:
    _images(root / "images", samples)
    for split, own in _splits(samples):
        rows = []
        for s in own:
            boxes = [f"{label},{x},{y},{x + w},{y + h}" for label, x, y, w, h in s.boxes] or [",,,,"]
            rows += [f"{s.name},{SIDE},{SIDE},{cells}" for cells in boxes]
        _lines(root / f"{split}_labels.csv", ["filename,width,height,class,xmin,ymin,xmax,ymax", *rows])


def box_lines(root: Path, samples: list[Sample]) -> None:
    """Writes Hugging Face's metadata.jsonl with objects."""
    for split, own in _splits(samples):
        _images(root / split, own)
        objects = ({"bbox": [box for _, *box in s.boxes], "category": [one[0] for one in s.boxes]} for s in own)
        rows = ({"file_name": s.name, "objects": listed} for s, listed in zip(own, objects, strict=True))
        _lines(root / split / "metadata.jsonl", map(json.dumps, rows))


Writer = Callable[[Path, list[Sample]], None]
OF_CLASSES: list[Writer] = [class_folders, table, lists, one_hot, json_lines, webdataset, parquet]
OF_BOXES: list[Writer] = [coco, yolo, darknet, voc, labelme, box_table, box_lines]
