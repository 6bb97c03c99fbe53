"""Takes a few steps of a built-in recipe, on generated data and with random weights, so that nothing is downloaded."""

import json
import os
import runpy
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import runner
from runner.config.compose import Composer, resolve
from runner.config.tree import Settings

CHECKOUT = Path(__file__).parents[1]
RECIPES = sorted(file.stem for file in (CHECKOUT / "conf/experiment").glob("[!_]*.yaml"))

_STEPS = 3
_SHAPES = [(640, 480), (480, 640), (512, 512)]


def write_objects(folder: Path, count: int) -> Path:
    """Writes a COCO set of noise in several shapes, with one to three coloured boxes on each image."""
    random = np.random.RandomState(0)
    for split, number in [("train", count), ("val", 2)]:
        (folder / split).mkdir(parents=True)
        images, objects = [], list[dict[str, Any]]()
        for index in range(number):
            width, height = _SHAPES[index % len(_SHAPES)]
            image = Image.fromarray(random.randint(256, size=(12, 12, 3), dtype=np.uint8)).resize((width, height))
            for category in range(1, index % 3 + 2):
                x, y, w, h = random.randint([0, 0, 150, 150], [200, 200, 250, 250]).tolist()
                image.paste(["red", "green", "blue"][category - 1], (x, y, x + w, y + h))
                objects.append(
                    {"id": len(objects) + 1, "image_id": index, "category_id": category, "bbox": [x, y, w, h]}
                )
            image.save(folder / split / f"{index}.jpg")
            images.append({"id": index, "file_name": f"{index}.jpg", "width": width, "height": height})
        categories = [{"id": number, "name": name} for number, name in enumerate(["red", "green", "blue"], 1)]
        document = {"images": images, "annotations": objects, "categories": categories}
        (folder / split / "_annotations.coco.json").write_text(json.dumps(document))
    return folder


def try_recipe(recipe: str, scratch: Path, small: bool) -> dict[str, Any]:
    """Trains and evaluates it with two workers. It changes the environment, so give it a process of its own.

    `scratch` holds Fashion-MNIST's files, and the folders `photos` and `objects`.
    """
    os.environ |= {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(scratch / "cache")}
    settings = resolve(Composer().compose([f"experiment={recipe}", "name=run"]))
    run = runner.train(
        f"experiment={recipe}",
        *_data(settings, scratch, small),
        *_weights(settings["model"], scratch),
        f"data.batch_size={min(settings['data']['batch_size'], 2 if small else 16)}",
        "data.workers=2",
        "data.eval_subset=2",
        "trainer.accumulate=auto",
        f"trainer.max_steps={_STEPS}",
        "lr_scale=1e-6",  # Random weights could diverge at an lr that was meant for others, or for a larger batch.
        "logger=none",
        f"output_root={scratch}",
        f"name={recipe}",
    )
    summary = run.summary
    detail = f"{summary['step']} steps"
    if peak := summary["perf"].get("peak_gpu_memory_mb"):
        detail += f", {peak:,.1f} MB of GPU memory"
    return {"result": "passed" if summary["status"] == "finished" else "failed", "detail": detail}


def _data(settings: Settings, scratch: Path, small: bool) -> list[str]:
    data = settings["data"]
    if data["_target_"].endswith("fashion_mnist"):
        return [f"data.root={scratch}"]
    folder = "objects" if settings["task"]["_target_"].endswith("Detection") else "photos"
    sized = [key for key in ("image_size", "eval_size", "max_size") if small and isinstance(data.get(key), int)]
    return [f"data.root={scratch / folder}", *(f"data.{key}=64" for key in sized)]


def _weights(model: Settings, scratch: Path) -> list[str]:
    """A Hugging Face model's architecture is a download too, so the tests' small one of its family stands in."""
    if "huggingface" not in model["_target_"]:
        return ["model.pretrained=false"] if "pretrained" in model else []
    stand_in_for = runpy.run_path(str(CHECKOUT / "tests/support/repositories.py"))["stand_in_for"]
    with chdir(scratch):
        return [f"model.name={stand_in_for(model['name'])}"]
