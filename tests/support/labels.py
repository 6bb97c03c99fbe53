"""Reads sets with the runner, and writes them without it, from each format's own description."""

import functools
import io
import json
import shutil
import tarfile
from pathlib import Path
from xml.sax.saxutils import escape

import pytest

from runner.config.compose import Composer
from runner.errors import UserError
from runner.jobs.single import make_job
from runner.setup.data import read_source
from support.data import picture

CLASSES = ["R&D <1>", "big dog", "cat", "émeu"]


@functools.cache
def _config(*lines):
    composer = Composer([])
    return make_job(composer, composer.compose(list(lines)), lines).config


def read(root, *overrides, detecting=True):
    """Returns the splits as the runner reads them from data.root alone, before it holds any out."""
    config = _config("experiment=detect" if detecting else "experiment=finetune", "data.root=set", *overrides)
    return read_source(config.with_values({"data.root": str(Path(root).absolute())}))


def refusal(root, *overrides, detecting=False):
    """Returns the message with which reading is refused."""
    with pytest.raises(UserError) as raised:
        read(root, *overrides, detecting=detecting)
    return str(raised.value)


def labels_of(source, name="train"):
    """Returns each image's class, or the list of its classes."""
    split = source.splits[name]
    if split.label_kind == "class":
        return [split.classes[label] for label in split.labels()]
    return [[split.classes[label] for label in own] for own in split.labels()]


def boxes_of(source):
    """Returns, for each split and file's name, its objects as (class, x, y, width, height)."""
    return {
        name: {
            Path(truth.files[image]).name: [
                (truth.classes[truth.labels[row]], *truth.boxes[row].round(2).tolist()) for row in truth.objects(image)
            ]
            for image in range(len(truth))
        }
        for name, truth in ((name, split.annotations) for name, split in source.splits.items())
    }


def said(source):
    return "\n".join(problem.message for problem in source.problems)


def random_set(draw):
    """Returns, for each split, its images as (file, width, height, objects). Every class is in training."""
    found, count = {}, 0
    for split in ("train", "val"):
        found[split] = []
        for index in range(3):
            width, height, count = draw.randint(20, 60), draw.randint(20, 60), count + 1
            name = draw.choice(["{}.jpg", "a b.{}.png", "ü_{}.JPG"]).format(count)
            objects = [
                (label, draw.randint(0, 9), draw.randint(0, 9), draw.randint(2, 10), draw.randint(2, 10))
                for label in (CLASSES if index == 0 else draw.choices(CLASSES, k=draw.randint(0, 3)))
            ]
            found[split].append((picture(f"pictures/{name}", size=(width, height), seed=count), width, height, objects))
    return found


def expected_of(images):
    return {split: {file.name: objects for file, _, _, objects in own} for split, own in images.items()}


def _put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(content, file) if isinstance(content, Path) else file.write_text(content, encoding="utf-8")


def write_yolo(root, images, classes=CLASSES):
    paths = "".join(f"{split}: images/{split}\n" for split in images)
    _put(root / "data.yaml", f"path: /home/someone/set\n{paths}names: {json.dumps(classes, ensure_ascii=False)}\n")
    for split, own in images.items():
        for file, width, height, objects in own:
            _put(root / "images" / split / file.name, file)
            lines = (
                f"{classes.index(label)} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n"
                for label, x, y, w, h in objects
            )
            _put(root / "labels" / split / f"{file.stem}.txt", "".join(lines))


def write_voc(root, images, classes=None):
    for split, own in images.items():
        _put(root / f"ImageSets/Main/{split}.txt", "".join(f"{file.stem}\n" for file, *_ in own))
        for file, width, height, objects in own:
            _put(root / "JPEGImages" / file.name, file)
            parts = (
                f"<object>\n<name>{escape(label)}</name><difficult>0</difficult>\n<bndbox><xmin>{x}</xmin>"
                f"<ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox>\n</object>\n"
                for label, x, y, w, h in objects
            )
            head = f"<filename>{file.name}</filename>\n<size><width>{width}</width><height>{height}</height></size>\n"
            _put(root / f"Annotations/{file.stem}.xml", f"<annotation>\n{head}{''.join(parts)}</annotation>\n")


def write_labelme(root, images, classes=None):
    for split, own in images.items():
        for file, width, height, objects in own:
            _put(root / split / file.name, file)
            shapes = [
                {"label": label, "points": [[x + w, y], [x, y + h]], "group_id": None, "shape_type": "rectangle"}
                for label, x, y, w, h in objects
            ]
            document = {"shapes": shapes, "imagePath": f"..\\old\\{file.name}", "imageData": None}
            document |= {"imageHeight": height, "imageWidth": width}
            _put(root / split / f"{file.stem}.json", json.dumps(document, indent=2, ensure_ascii=False))


def write_box_table(root, images, classes=None):
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax,split"]
    for split, own in images.items():
        for file, width, height, objects in own:
            _put(root / "images" / file.name, file)
            cells = [f"{label},{x},{y},{x + w},{y + h}" for label, x, y, w, h in objects] or [",,,,"]
            lines += [f"{file.name},{width},{height},{box},{split}" for box in cells]
    _put(root / "boxes.csv", "\n".join(lines) + "\n")


def write_metadata(root, images, classes=None):
    for split, own in images.items():
        lines = []
        for file, _, _, objects in own:
            _put(root / split / file.name, file)
            listed = {"bbox": [box for _, *box in objects], "category": [label for label, *_ in objects]}
            lines.append(json.dumps({"file_name": file.name, "objects": listed}, ensure_ascii=False) + "\n")
        _put(root / split / "metadata.jsonl", "".join(lines))


WRITERS = [write_yolo, write_voc, write_labelme, write_box_table, write_metadata]


def write_tar(file, members, mode="w"):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, mode) as tar:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def _parts(folder, shards):
    classes = sorted({file.parent.name for file in folder.glob("*/*/*")})
    for split in sorted(one.name for one in folder.iterdir() if one.is_dir()):
        files = sorted((folder / split).glob("*/*"), key=str)
        for shard in range(shards):
            part = files[shard * len(files) // shards : (shard + 1) * len(files) // shards]
            yield f"{split}-{shard:05}", classes, part


def folder_as_tars(folder, root, shards=2, mode="w"):
    for name, classes, files in _parts(folder, shards):
        members = []
        for index, file in enumerate(files):
            label = str(classes.index(file.parent.name)).encode()
            members += [(f"{name}/{index}.jpg", file.read_bytes()), (f"{name}/{index}.cls", label)]
        write_tar(root / f"{name}.tar{'' if mode == 'w' else '.gz'}", members, mode)
        _put(root / "classnames.txt", "\n".join(classes))


def folder_as_parquet(folder, root, shards=2, **options):
    import pyarrow as pa
    from pyarrow import parquet

    (root / "data").mkdir(parents=True)
    for name, classes, files in _parts(folder, shards):
        features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
        table = pa.table(
            {
                "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
                "label": [classes.index(file.parent.name) for file in files],
            },
            metadata={"huggingface": json.dumps({"info": {"features": features}})},
        )
        parquet.write_table(table, root / f"data/{name}-of-{shards:05}.parquet", **{"row_group_size": 100} | options)
