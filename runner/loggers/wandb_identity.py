"""Where a run goes on W&B and what it is called there, from its config, W&B's variables and its own record."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config.builtin import load_yaml
from runner.config.secrets import redact
from runner.config.tree import flatten

Identity = dict[str, Any]

PLACE = ("project", "entity")
_VARIABLES = {
    "project": "WANDB_PROJECT",
    "entity": "WANDB_ENTITY",
    "name": "WANDB_NAME",
    "group": "WANDB_RUN_GROUP",
    "tags": "WANDB_TAGS",
    "job_type": "WANDB_JOB_TYPE",
    "notes": "WANDB_NOTES",
}
_taken_ids: set[str] = set()  # an agent's id serves one run, however many this process trains


def identity_of(
    saved: Identity | None, options: Mapping[str, Any], run_name: str, sweep: Mapping[str, Any]
) -> Identity:
    """An option wins over its variable, and that over what was saved. `sweep` has a job's sweep name and role."""
    variables: dict[str, Any] = {key: os.environ.get(name) for key, name in _VARIABLES.items()}
    variables["tags"] = variables["tags"] and variables["tags"].split(",")
    asked = {key: options.get(key) or variables[key] for key in _VARIABLES}
    if sweep and asked["name"]:
        asked["name"] = f"{asked['name']} {run_name}"
    identity: Identity = {"project": "vision-runner", "entity": None, "name": run_name, "tags": []}
    identity |= {"group": sweep.get("name"), "job_type": sweep.get("role")} | (
        saved or {"id": new_id(), "uploaded": None}
    )
    if saved is None and os.environ.get("WANDB_SWEEP_ID"):
        identity |= _from_the_agent(takes_id=not sweep)
        asked |= {key: variables[key] for key in PLACE if variables[key]}  # its sweep lives there
    elif identity["uploaded"] is not None or identity.get("sweep"):  # the run stays where it is on the server
        asked |= dict.fromkeys(PLACE)
    return redact(identity | {key: value for key, value in asked.items() if value})


def _from_the_agent(takes_id: bool) -> Identity:
    file, given = os.environ.get("WANDB_SWEEP_PARAM_PATH"), os.environ.get("WANDB_RUN_ID")
    entries = load_yaml(Path(file).read_text(encoding="utf-8")) if file else {}
    swept = {key: entry["value"] for key, entry in entries.items() if isinstance(entry, dict) and "value" in entry}
    found = {"sweep": os.environ["WANDB_SWEEP_ID"], "swept": swept}
    if takes_id and given and given not in _taken_ids:
        _taken_ids.add(given)
        found["id"] = given
    return found


def config_for(identity: Identity, config: Mapping[str, Any]) -> dict[str, Any]:
    """W&B's controller reads the swept values back, so a swept `optimizer` stays a name, beside its dotted keys."""
    swept = identity.get("swept", {})
    displaced = {key: value for key, value in config.items() if key in swept and isinstance(value, dict)}
    return {**config, **flatten(displaced), **swept}


def replacement_of(identity: Identity) -> Identity:
    return identity | {"id": new_id(), "uploaded": None, "replaces": [*identity.get("replaces", []), identity["id"]]}


def new_id() -> str:
    return secrets.token_hex(6)  # not from `random`, which training seeds
