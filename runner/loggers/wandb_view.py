"""Reads and writes a sweep's saved workspace, and leaves the user's edits in it.

wandb-workspaces would drop every setting that it does not know from a workspace that it loads and saves, so the two
queries are made here, as it makes them.
"""

import copy
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from runner.loggers.wandb_client import Server
from runner.loggers.wandb_identity import new_id
from runner.loggers.wandb_labels import digest_of
from runner.loggers.wandb_sweep import SweepOnWandb

Spec = dict[str, Any]

_OURS = "runner"  # starts the id of each panel and section that the runner made
_READ = """query View($entityName: String, $name: String, $viewType: String, $viewName: String) {
  project(name: $name, entityName: $entityName) {
    allViews(viewType: $viewType, viewName: $viewName) { edges { node { id displayName description spec } } }
  }
}"""
_WRITE = """mutation UpsertView2($id: ID, $entityName: String, $projectName: String, $type: String, $name: String,
                     $displayName: String, $description: String, $spec: String) {
  upsertView(input: {id: $id, entityName: $entityName, projectName: $projectName, type: $type, name: $name,
                     displayName: $displayName, description: $description, spec: $spec, createdUsing: WANDB_SDK}) {
    view { id name }
  }
}"""


@dataclass(frozen=True)
class Selection:
    """Which of a project's runs a workspace shows."""

    groups: list[str]  # empty if some run has none
    sweep_id: str
    borrowed: list[str]  # the ids of runs that count, although they lack the sweep's id
    outdated: list[str]  # the ids of runs that may have it, and no longer count


@dataclass(frozen=True)
class View:
    id: str
    title: str
    mark: str | None  # what its last writer left in its description
    spec: Spec


def open_view(server: Server, sweep: SweepOnWandb) -> View | None:
    """Returns the sweep's workspace, or None if it needs a new one. It makes the project if there is none yet.

    If a copy of the folder on another machine has saved the workspace since, this folder becomes a sweep of its own.
    """
    sweep.view = sweep.view or new_id()
    place = {"entityName": sweep.entity, "name": sweep.project}
    project = server.ask(_READ, **place, viewType="project-view", viewName=f"nw-{sweep.view}-v")["project"]
    if project is None:
        server.call(lambda api: api.create_project(sweep.project, sweep.entity))
    elif edges := project["allViews"]["edges"]:
        node = edges[0]["node"]
        mark = re.search(r"\(update (\w+)\)", node.get("description") or "")
        view = View(node["id"], node["displayName"], mark[1] if mark else None, json.loads(node["spec"]))
        if view.mark in (None, *sweep.marks):
            return view
        sweep.id, sweep.runs = new_id(), []
    if sweep.parts or (project and edges):  # The old name is taken, or was deleted.
        sweep.view, sweep.parts = new_id(), []
    return None


def save_view(server: Server, sweep: SweepOnWandb, view: View | None, title: str, spec: Spec) -> str:
    """Brings the workspace up to date with `spec`, and returns its address."""
    ours = _with_ids(spec)
    wanted = _merged(view.spec, ours, sweep.parts) if view else ours
    if not view or wanted != view.spec:
        # The server may take a save whose answer never arrives, so both marks are this folder's.
        sweep.marks = [*([view.mark] if view and view.mark else []), new_id()]
        server.ask(
            _WRITE,
            **{"id": view.id} if view else {},
            entityName=sweep.entity,
            projectName=sweep.project,
            type="project-view",
            name=f"nw-{sweep.view}-v",
            displayName=view.title if view else title,
            description=f"Kept up to date by vision-runner (update {sweep.marks[-1]})",
            spec=json.dumps(wanted),
        )
    sweep.parts = [*_panel_ids(ours), *(digest_of(_run_set(ours)[key]) for key in ("filters", "grouping"))]
    return f"{server.app_url}/{sweep.entity}/{sweep.project}?nw={sweep.view}"


def _with_ids(spec: Spec) -> Spec:
    """Names each panel for its content, so that it keeps its id for as long as the runner has no change to it."""
    spec = copy.deepcopy(spec)
    for section in _sections(spec):
        section["__id__"] = _OURS + digest_of(section["name"], 10)
        for panel in section["panels"]:
            panel["__id__"] = _OURS + digest_of([section["name"], panel["viewType"], panel["config"]], 10)
    return spec


def _merged(theirs: Spec, ours: Spec, sent: Collection[str]) -> Spec:
    """Returns the server's workspace with only those changes that the runner has made since it `sent` its parts."""
    spec = copy.deepcopy(theirs)
    sections, wanted, known = _sections(spec), set(_panel_ids(ours)), {*sent, *_panel_ids(spec)}
    for held in sections:
        held["panels"] = [one for one in held.get("panels", []) if not _is_ours(one) or one["__id__"] in wanted]
    for place, own in enumerate(_sections(ours)):
        section = next((one for one in sections if one.get("__id__") == own["__id__"]), None)
        if section is None:
            sections.insert(place, section := own | {"panels": []})
        for index, panel in enumerate(own["panels"]):
            if panel["__id__"] not in known:
                section["panels"].insert(index, panel)
    sections[:] = [section for section in sections if section["panels"] or not _is_ours(section)]
    for key in ("filters", "grouping"):
        if digest_of(_run_set(ours)[key]) not in sent:
            _run_set(spec)[key] = _run_set(ours)[key]
    return spec


def _is_ours(part: Spec) -> bool:
    return str(part.get("__id__")).startswith(_OURS)


def _sections(spec: Spec) -> list[Spec]:
    return spec["section"]["panelBankConfig"]["sections"]


def _panel_ids(spec: Spec) -> list[str]:
    return [panel.get("__id__") for section in _sections(spec) for panel in section.get("panels", [])]


def _run_set(spec: Spec) -> Spec:
    return spec["section"]["runSets"][0]
