"""Rewrites a fresh run or sweep as an earlier release would have stored it, for cases that no fixture holds."""

import json
from pathlib import Path

import torch
import yaml

from runner.config.tree import without
from runner.storage.upgrade.defaults import ADDED_KEYS

# Revision 0 is the first release, and revision 1 is release 1af8034.
_LACKED_KEYS = [list(ADDED_KEYS), ["redo_stale", "data.group_copies", "data.drop_repeats", "logger.wandb.images"]]
_LISTS = [{}, {"new_defaults": ["model files", "task subclasses", "side by side"]}]


def as_format_1(folder, revision=0):
    """The run must have been trained with the values that the missing keys stand for."""
    folder, lacked = Path(folder), _LACKED_KEYS[revision]
    for file in folder.rglob("ingredients.json"):
        file.unlink()
    for file in folder.rglob("config.yaml"):
        file.write_text(yaml.safe_dump(without(yaml.safe_load(file.read_text()), lacked), sort_keys=False))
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
        torch.save(checkpoint | {"format_version": 1, "config": without(checkpoint["config"], lacked)}, file)


def _meta(meta, revision):
    meta = {name: value for name, value in meta.items() if value is not None}
    return without(meta, ["code", "rebuilt", "sweep.tuning", "sweep.method"])


def _sweep(sweep, revision):
    notes = {"rounds": sweep.pop("rounds"), "points": sweep.pop("sobol_points")}
    sweep = without(sweep, ["strategy", "side_by_side", "search_trials"])
    if revision > 0:
        return sweep | {"notes": {name: value for name, value in notes.items() if value}}
    return sweep | {"jobs": {name: without(job, ["overrides", "tuned"]) for name, job in sweep["jobs"].items()}}
