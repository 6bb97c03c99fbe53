"""Small data sets on disk."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.torch import save_file

COLOURS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}
PHOTOS = (
    "logger=none",
    "trainer.device=cpu",
    "data=image_folder",
    "data.image_size=16",
    "data.batch_size=4",
    "model.widths=[8]",
    "trainer.epochs=2",
)


def picture(path, colour=(120, 120, 120), size=(40, 30), seed=0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.RandomState(seed).randint(-25, 25, (size[1], size[0], 3))
    Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8)).save(
        path, "PNG" if path.suffix == ".png" else "JPEG"
    )
    return path


def photo_folder(root, splits=(("train", 4), ("val", 2)), classes=COLOURS, seed=0):
    for split, count in splits:
        for name, colour in classes.items():
            for index in range(count):
                seed += 1
                picture(Path(root, split, name, f"{index}.jpg"), colour, seed=seed)
    return Path(root).absolute()


def fashion_files(root):
    """Writes 40 random images for each part of Fashion-MNIST, in its own format."""
    random = np.random.RandomState(0)
    Path(root).mkdir()
    for part in ("train", "t10k"):
        arrays = {"images-idx3": random.randint(0, 256, (40, 28, 28)), "labels-idx1": np.arange(40) % 10}
        for kind, values in arrays.items():
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            Path(root, f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + values.astype("u1").tobytes()))


def tagged():
    """Each image has the colours that its tags name."""
    lines, random = ["file,labels,split"], np.random.RandomState(0)
    for index, split in enumerate(["train"] * 24 + ["val"] * 16 + ["test"] * 16):
        on = [index >> bit & 1 for bit in range(3)]
        picture(f"set/{index}.png", [100 + 40 * one + random.randint(-25, 25) for one in on[::-1]], seed=index)
        lines.append(f"{index}.png,{'|'.join(np.array(sorted(COLOURS))[np.flatnonzero(on)])},{split}")
    Path("set/labels.csv").write_text("\n".join(lines))
    return (*PHOTOS, "data=csv", "data.root=set", "optimizer=adamw", "lr_scale=10")


def coco_document(images=3):
    """Two objects an image, with boxes, masks and keypoints, under awkward ids."""
    objects = []
    for image in range(images):
        for place, category in enumerate([0, 90 if image % 2 else 7]):
            x, y, w, h = 4 + 30 * place, 5 + image, 20, 24
            objects.append(
                {
                    "id": len(objects),
                    "image_id": image,
                    "category_id": category,
                    "bbox": [x, y, w, h],
                    "area": w * h,
                    "iscrowd": 0,
                    "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]],
                    "keypoints": [x + 10, y + 2, 2, x + 3, y + 20, 2, x + 17, y + 20, 1],
                }
            )
    points = ["nose", "left_paw", "right_paw"]
    return {
        "images": [{"id": image, "file_name": f"{image}.png", "width": 64, "height": 48} for image in range(images)],
        "annotations": objects,
        "categories": [
            {"id": id, "name": name, "keypoints": points} for id, name in [(0, "cat"), (7, "dog"), (90, "émeu")]
        ],
    }


def write_coco(file, document=None, images=None, seed=0):
    file, document = Path(file), document or coco_document()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(document))
    for index, record in enumerate(document["images"] if images else []):
        path = picture(
            Path(images, record["file_name"]), (30, 30, 30), (record["width"], record["height"]), seed + index
        )
        image = Image.open(path).copy()
        for one in document["annotations"]:
            x, y, w, h = one["bbox"]
            if one["image_id"] == record["id"] and min(w, h) > 0:
                image.paste((250, 2 * one["category_id"], 30 * one["category_id"] % 256), (x, y, x + w, y + h))
        image.save(path)
    return file.absolute()


def own_results(document):
    return [
        {key: value for key, value in one.items() if key not in ("id", "area", "iscrowd")} | {"score": 1.0}
        for one in document["annotations"]
    ]


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def cache_on_hub(repository, state):
    """Lays out the Hugging Face cache as a download would."""
    root = Path(os.environ["HF_HOME"], "hub", f"models--{repository.replace('/', '--')}")
    (root / "snapshots" / ("0" * 40)).mkdir(parents=True, exist_ok=True)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs/main").write_text("0" * 40)
    file = root / "snapshots" / ("0" * 40) / "model.safetensors"
    save_file(state, file)
    return file
