"""Runs and sweeps of earlier formats, and kills between a command's writes."""

import itertools
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import torch
import yaml

from runner.config.tree import get, without
from runner.storage.upgrade.defaults import ADDED_KEYS
from support import ROOT

# These commands made the fixtures.
AS_MADE = ("logger=none", "trainer.threads=1", "output_root=saved")
FAIR = (
    *AS_MADE,
    *["name=fair", "sweeps=fair_optimizers", "optimizer=sgd,adamw", "tune.lr_factors=[1,10]", "tune.seeds=2"],
    *["model.widths=[4]", "trainer.max_steps=12"],
)
FOLDER = (
    *AS_MADE,
    *["name=folder", "data=image_folder", "data.root=saved/photos", "data.val_fraction=0.25", "data.image_size=8"],
    *["data.batch_size=4", "model.widths=[4]", "trainer.epochs=3"],
)

# Revision 0 is the first release, and revision 1 is release 1af8034.
_KEYS_OF_REVISION_1 = [
    *["notes", "param_groups.layer_decay", "task.class_weights", "task.max_detections"],
    *(f"data.{name}" for name in ("fold", "folds", "labels", "pixel_max", "resize", "split_by", "transforms")),
    *(f"trainer.{name}" for name in ("cudnn_benchmark", "feature_cache_mb", "find_unused_parameters", "keep")),
    *(f"trainer.{name}" for name in ("probe", "tf32", "timeout_minutes")),
    *(f"logger.wandb.{name}" for name in ("job_type", "log_model", "name")),
]
_LACKED_KEYS = [list(ADDED_KEYS), [key for key in ADDED_KEYS if key not in _KEYS_OF_REVISION_1]]
_LISTS = [{}, {"new_defaults": ["model files", "task subclasses", "side by side"]}]


def fixture(version):
    return Path(shutil.copytree(ROOT / f"tests/fixtures/format-{version}", "saved"))


class Killed(BaseException):
    pass


def failing_each_write(folder, command):
    """Kills the command at its first write and yields, then at its second, and so on. The folder is reset each time."""
    original, replace = shutil.copytree(folder, "before-the-kills"), os.replace
    for allowed in itertools.count():
        writes = itertools.count()

        def dying(*paths, writes=writes, allowed=allowed):
            if next(writes) >= allowed:  # Every later write fails too, so that nothing can tidy up.
                raise Killed
            replace(*paths)

        shutil.rmtree(folder)
        shutil.copytree(original, folder)
        try:
            with mock.patch.object(os, "replace", dying):
                command()
            return
        except Killed:
            yield


def states_at_each_write(folder, command):
    """Runs the command once, and returns copies of the folder as a kill before each write would have left it."""
    states, replace = [], os.replace

    def copying(*paths):
        states.append(Path(shutil.copytree(folder, f"states/{len(states)}")))
        replace(*paths)

    with mock.patch.object(os, "replace", copying):
        command()
    return states


def as_format_1(folder, revision=0):
    """Rewrites a fresh run or sweep as an earlier release would have stored it.

    It must have been trained with the values that the missing keys stand for.
    """
    folder, lacked = Path(folder), _LACKED_KEYS[revision]
    for file in folder.rglob("ingredients.json"):
        file.unlink()
    for file in folder.rglob("config.yaml"):
        file.write_text(yaml.safe_dump(_config(yaml.safe_load(file.read_text()), lacked), sort_keys=False))
    for name, downgrade in [("meta.json", _meta), ("sweep.json", _sweep)]:
        for file in folder.rglob(name):
            record = downgrade(json.loads(file.read_text()), revision)
            del record["defaults_revision"]
            file.write_text(json.dumps(record | {"format_version": 1} | _LISTS[revision]))
    for file in folder.rglob("summary.json"):
        file.write_text(json.dumps(without(json.loads(file.read_text()), ["format_version"])))
    for file in folder.rglob("checkpoints/*.pt"):
        checkpoint = torch.load(file, weights_only=True)
        del checkpoint["defaults_revision"]
        preprocessing = checkpoint["preprocessing"]
        preprocessing["kind"] = {None: "none", "objects": "detection"}.get(preprocessing.pop("label_kind"), "photo")
        del preprocessing["model_normalises"]
        torch.save(checkpoint | {"format_version": 1, "config": _config(checkpoint["config"], lacked)}, file)


def _config(config, lacked):
    if get(config, "trainer.freeze_bn") == "auto":  # Where nothing is frozen, the two are the same.
        config["trainer"]["freeze_bn"] = "none"
    return without(config, lacked)


def _meta(meta, revision):
    meta = {name: value for name, value in meta.items() if value is not None}
    return without(meta, ["code", "rebuilt", "resolved", "sweep.tuning", "sweep.method"])


def _sweep(sweep, revision):
    notes = {"rounds": sweep.pop("rounds"), "points": sweep.pop("sobol_points")}
    sweep = without(sweep, ["strategy", "side_by_side", "search_trials"])
    if revision > 0:
        return sweep | {"notes": {name: value for name, value in notes.items() if value}}
    return sweep | {"jobs": {name: without(job, ["overrides", "tuned"]) for name, job in sweep["jobs"].items()}}
