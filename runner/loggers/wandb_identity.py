"""Decides where a run goes on W&B and what it is called there, from its config, W&B's variables and its record."""

import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runner.config.builtin import load_yaml
from runner.config.secrets import redact
from runner.config.tree import flatten
from runner.errors import UserError
from runner.storage.directory import RunDirectory
from runner.storage.records import WandbRun

log = logging.getLogger(__name__)

_PLACE = ("project", "entity")
_VARIABLES = {
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "name": "WANDB_NAME",
    "group": "WANDB_RUN_GROUP",
    "tags": "WANDB_TAGS",
    "job_type": "WANDB_JOB_TYPE",
    "notes": "WANDB_NOTES",
}
_taken_ids: set[str] = set()  # An agent's id serves one run, however many this process trains.


def identity_of(
    saved: WandbRun | None, options: Mapping[str, Any], run_name: str, sweep: str | None, role: str | None
) -> WandbRun:
    """An option wins over its variable, and that over what was saved. A job gives its sweep's name and its role."""
    variables: dict[str, Any] = {key: os.environ.get(name) for key, name in _VARIABLES.items()}
    variables["tags"] = variables["tags"] and variables["tags"].split(",")
    asked = {key: options.get(key) or variables[key] for key in _VARIABLES}
    identity = saved or WandbRun(
        id=new_id(),
        project="vision-runner",
        entity=None,
        name=run_name,
        group=sweep,
        job_type=role,
        tags=[],
        uploaded=None,
    )
    if saved is None and os.environ.get("WANDB_SWEEP_ID"):
        identity = _under_the_agent(identity, takes_id=not sweep)
        asked |= {key: variables[key] for key in _PLACE if variables[key]}  # The agent's sweep lives there.
    elif identity.uploaded is not None or identity.sweep:  # The run stays where it is on the server.
        asked |= dict.fromkeys(_PLACE)
    return _relabelled(identity, {key: value for key, value in asked.items() if value}, run_name if sweep else "")


def changed(identity: WandbRun, changes: Mapping[str, Any], job: str) -> WandbRun:
    """Applies the options that `sync` was given. A run that moves leaves its W&B sweep, which cannot follow."""
    new = _relabelled(identity, {key: value for key, value in changes.items() if key in _VARIABLES}, job)
    new.project, new.name = new.project or identity.project, new.name or identity.name  # Neither can be null.
    return new if (new.project, new.entity) == (identity.project, identity.entity) else replace(new, sweep=None)


def _relabelled(identity: WandbRun, labels: dict[str, Any], job: str) -> WandbRun:
    """Hides any credentials. A sweep's jobs are all given one name, so each adds its own, which is `job`."""
    if job and labels.get("name"):
        labels["name"] = f"{labels['name']} {job}"
    return replace(identity, **redact({key: getattr(identity, key) for key in (*_VARIABLES, "swept")} | labels))


def _under_the_agent(identity: WandbRun, takes_id: bool) -> WandbRun:
    file, given = os.environ.get("WANDB_SWEEP_PARAM_PATH"), os.environ.get("WANDB_RUN_ID")
    entries = load_yaml(Path(file).read_text(encoding="utf-8")) if file else {}
    identity.sweep = os.environ["WANDB_SWEEP_ID"]
    identity.swept = {
        key: entry["value"] for key, entry in entries.items() if isinstance(entry, dict) and "value" in entry
    }
    if takes_id and given and given not in _taken_ids:
        _taken_ids.add(given)
        identity.id = given
    return identity


def config_for(identity: WandbRun, config: Mapping[str, Any]) -> dict[str, Any]:
    """W&B's controller reads the swept values back, so a swept `optimizer` stays a name, beside its dotted keys."""
    displaced = {key: value for key, value in config.items() if key in identity.swept and isinstance(value, dict)}
    marks = {"upload_id": identity.uploads[-1] if identity.uploads else None, "sweep_id": identity.member_of}
    return {**config, **flatten(displaced), **identity.swept, **{key: mark for key, mark in marks.items() if mark}}


def replacement_of(identity: WandbRun) -> WandbRun:
    return replace(_unsent(identity), replaces=[*identity.replaces, identity.id])


def separated(identity: WandbRun, folder: Path) -> WandbRun:
    """Returns the identity of a folder that leaves its W&B run to another. A name that was the folder's follows it."""
    log.info(f"This folder gets a run of its own on W&B, because {identity.id} belongs to another copy of it.")
    name = redact(folder.name) if identity.name == Path(identity.home or "").name else identity.name
    return replace(_unsent(identity), name=name, replaces=[])


def _unsent(identity: WandbRun) -> WandbRun:
    return replace(identity, id=new_id(), uploaded=None, uploads=[], member_of=None, axes=[])


def settled(identity: WandbRun, folder: Path) -> WandbRun:
    """Returns the identity with which the folder may write to W&B. A copy gets a new id, and a moved run keeps its."""
    if is_copy(identity, folder):
        identity = separated(identity, folder)
    return replace(identity, home=home_of(folder))


def is_copy(identity: WandbRun, folder: Path) -> bool:
    """Returns whether the folder that this one was copied from is still there, with the same id."""
    if not (identity.home and is_elsewhere(identity.home, folder)):
        return False
    try:
        original = RunDirectory(Path(identity.home), read_only=True).meta().wandb
    except (UserError, OSError):
        return False
    return original is not None and identity.id in (original.id, *original.replaces)


def home_of(folder: Path) -> str:
    return redact(os.path.realpath(folder))


def is_elsewhere(home: str, folder: Path) -> bool:
    """Returns whether `home` is a folder other than this one."""
    return os.path.isdir(home) and not os.path.samefile(home, folder)


def new_id() -> str:
    return secrets.token_hex(6)  # `random` would not do, because training seeds it.
