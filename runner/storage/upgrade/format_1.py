"""From format 1 to format 2.

Format 1 gained fields over time, so any but the first ones may be missing. It spans three revisions of the defaults.
"""

import copy
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from runner.config.changes import data_place
from runner.config.overrides import key_of, prepare
from runner.config.tree import Settings, flatten, get, merged
from runner.errors import UserError
from runner.storage.files import read_json
from runner.storage.settings_file import read_settings

Document = dict[str, Any]

_LENGTH_KEYS = ("trainer.epochs", "trainer.max_steps", "monitor.patience")
# A user's reader that named one of these keys had it to itself. The values leave the runner's feature unused.
_READERS_OWN_KEYS = {
    **dict.fromkeys(["folds", "fold", "pixel_min", "pixel_max", "group_column"]),
    **{"transforms": [], "resize": "crop", "labels": "single", "tile": "none", "unlabelled": "usual"},
}
_STUDY_METHOD = (
    "The trials were scrambled Sobol points on a log scale around each arm's default. All ran a third of the schedule, "
    "and three eighths finished: the best at that point, and some with learning rates beyond the best finished trial's "
    "if that was the highest or lowest. A range whose best trial lay near an end was extended tenfold, at most twice."
)


def settings(saved: Settings, path: Path) -> Settings:
    """Upgrades a config.yaml, which names no format. The meta.json beside it tells its age."""
    if with_own_components_settled(saved, 0) == saved:
        return saved
    stored = _json_at(path.with_name("meta.json"))
    return with_own_components_settled(saved, stored.get("defaults_revision", _revision_of(stored, saved)))


def with_own_components_settled(saved: Settings, revision: int) -> Settings:
    """Writes down how that revision ran the user's own reader and task."""
    if revision <= 1 and not str(get(saved, "data._target_", "runner.")).startswith("runner."):
        saved = merged(saved, {"data": {"own_keys": copy.deepcopy(_READERS_OWN_KEYS)}})
    if revision <= 2 and not str(get(saved, "task._target_", "runner.")).startswith("runner."):
        saved = merged(saved, {"task": {"cross_fit_thresholds": False} | saved["task"]})  # It may be a subclass.
    return _with_own_task_settled(saved) if revision == 0 else saved


def _with_own_task_settled(saved: Settings) -> Settings:
    """The rules of a built-in task did not yet apply to its subclass."""
    if str(get(saved, "task._target_", "runner.")).startswith("runner."):
        return saved
    if get(saved, "task.iou_type", "") is None:
        saved = merged(saved, {"task": {"iou_type": "bbox"}})
    if get(saved, "trainer.clip.mode") == "auto":
        saved = merged(saved, {"trainer": {"clip": {"mode": "none"}}})
    return saved


def _meta(meta: Document, path: Path) -> Document:
    saved = _settings_in(path.parent)
    targets = " ".join(str(value) for key, value in flatten(saved).items() if key.endswith("_target_"))
    filled = {
        "config_dirs": _config_dirs_in(meta),
        "resolved": _resolved_in(saved),
        "emulated": meta.get("device") == "cpu" and get(saved, "trainer.amp") != "fp32",
    }
    upgraded = {
        "defaults_revision": _revision_of(meta, saved),
        "code": {targets: meta["code"]} if "code" in meta else {},  # It covered the runner and the user's modules.
        "sweep": meta.get("sweep") and _place_in_sweep(meta, path),
        "wandb": meta.get("wandb") and {"job_type": None, "tags": []} | meta["wandb"],
    }
    return filled | meta | upgraded


def _revision_of(record: Document, saved: Settings) -> int:
    """A run or sweep listed the changes of default that it had. If that list is lost, the values give them away."""
    if changes := record.get("new_defaults"):
        return 2 if "data.group_copies" in changes else 1
    if "command" in record:
        return 0
    if get(saved, "data.group_copies") or get(saved, "data.drop_repeats"):
        return 2
    first = {"trainer.keep": "all", "data.split_by": "path", "data.labels": "single"}
    return 0 if all(get(saved, key, value) == value for key, value in first.items()) else 1


def _resolved_in(saved: Settings) -> dict[str, str]:
    """A run that monitors its task's main score is taken to have left that open."""
    if (
        re.fullmatch(r"val/(top1|mAP|\w+_AP)", str(get(saved, "monitor.metric")))
        and get(saved, "monitor.mode") == "max"
    ):
        return {"monitor.metric": "It is the task's main score.", "monitor.mode": "A higher score is better."}
    return {}


def _config_dirs_in(meta: Document) -> list[str]:
    words = [part for word in meta.get("command", []) for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    return [str(Path(meta["cwd"], value)) for flag, value in pairwise(words) if flag in ("--config-dir", "-cd")]


def _place_in_sweep(meta: Document, path: Path) -> Document:
    """Adds what reports used to infer: how the arm was tuned, and the sentences about the sweep's method."""
    place = {"name": path.parent.parent.name, "arm": "all runs", "role": "run"} | meta["sweep"]
    rounds, sentences = place.get("rounds"), []
    if place["role"] != "run":
        is_study = rounds or "cut" in meta
        tuning = {"range_key": "tune.space", "edge": 0.15} if is_study else {"range_key": "tune.lr_factors", "edge": 0}
        place = {"untuned": {"lr_scale": 1.0}, "tuning": tuning} | place
        if rounds:
            sentences.append(_STUDY_METHOD)
    if rounds and len(seeds := rounds["seeds"]) > 1:
        sentences.append(
            f"The arms were compared after {', '.join(map(str, seeds[:-1]))} and {seeds[-1]} seeds, each time at the "
            f"level 0.05/{len(seeds)}. Beaten arms were dropped, and the sweep stopped at its first answer."
        )
    return place | {"method": " ".join(sentences)}


def _summary(summary: Document, path: Path) -> Document:
    """A kill while a finished run was being lengthened could leave the new settings beside the old result."""
    changes = _json_at(path.with_name("meta.json")).get("changes", [])
    lengthened = any(change["step"] == summary.get("step") and change["key"] in _LENGTH_KEYS for change in changes)
    return summary | {"status": "running"} if lengthened and summary.get("status") == "finished" else summary


def _checkpoint(checkpoint: Document, path: Path) -> Document:
    config = checkpoint["config"]
    revision = _revision_of({}, config)
    preprocessing = dict(checkpoint["preprocessing"])
    kind = preprocessing.pop("kind")
    of_images = "tags" if get(config, "data.labels") == "multi" else "class"
    preprocessing["label_kind"] = {"none": None, "detection": "objects"}.get(kind, of_images)
    preprocessing["model_normalises"] = kind == "detection"
    upgraded = {
        "preprocessing": preprocessing,
        "defaults_revision": revision,
        "config": with_own_components_settled(config, revision),
    }
    return {"channels_last": False} | checkpoint | upgraded


def _sweep(sweep: Document, path: Path) -> Document:
    notes, command = sweep.get("notes", {}), get(sweep, "command.overrides", [])
    jobs = {name: _job(job, command, path.parent / name) for name, job in sweep.get("jobs", {}).items()}
    if notes.get("points") or any(job["role"] != "run" for job in jobs.values()):
        strategy = "study"
    elif notes.get("rounds"):
        strategy = "decide"
    else:
        strategy = "search" if "trials" in notes or {"sweeps=search", "hydra/sweeper=optuna"} & {*command} else "grid"
    # A sweep file of the user's own may have made it a search, too.
    may_search = strategy == "search" or (strategy == "grid" and get(sweep, "command.config_dirs"))
    return sweep | {
        "defaults_revision": _revision_of(sweep, {}),
        "strategy": strategy,
        "side_by_side": "side by side" in sweep.get("new_defaults", ()),
        "rounds": notes.get("rounds"),
        "sobol_points": notes.get("points", {}),
        "search_trials": notes.get("trials", _trials_in(jobs) if may_search else []),
        "jobs": jobs,
    }


def _job(job: Document, command: list[str], folder: Path) -> Document:
    if saved := _settings_in(folder):
        job = job | {"data": data_place(saved)}  # The hash was made in another way.
        if job["role"] != "run":
            job = {"tuned": {"lr_scale": saved.get("lr_scale")}} | job
    if job["role"] == "run" and "overrides" not in job:
        with suppress(UserError):  # An arm with a space in a value cannot be split.
            own = prepare([*(word for word in job["arm"].split() if "=" in word), f"seed={job['seed']}"], False)
            job = job | {"overrides": list({key_of(line): line for line in [*command, *own]}.values())}
    return job


def _trials_in(jobs: dict[str, Document]) -> list[dict[str, str]]:
    """Returns the values that varied in each job. Its arm names all their keys, except the seed."""
    trials = []
    for name, job in jobs.items():
        varied = {*map(key_of, job["arm"].split()), *re.findall(r"(?:^|,)(seed)=", name)}
        trials.append({key_of(one): one.partition("=")[2] for one in job.get("overrides", []) if key_of(one) in varied})
    return trials


def _settings_in(run: Path) -> Settings:
    with suppress(UserError, OSError):  # The file's own reader reports any damage.
        return read_settings(run / "config.yaml")
    return {}


def _json_at(path: Path) -> Document:
    with suppress(UserError, OSError):
        return read_json(path)
    return {}


UPGRADES = {
    "Meta": _meta,
    "Summary": _summary,
    "Ingredients": lambda ingredients, path: ingredients,
    "Checkpoint": _checkpoint,
    "Sweep": _sweep,
}
