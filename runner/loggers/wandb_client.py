"""Starts and ends W&B runs, with every wait bounded and never a prompt."""

import os
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.status import Status

DEFAULT_PROJECT = "vision-runner"
_PROBE_SECONDS = 3
_INIT_SECONDS = 5
_FINISH_SECONDS = 10


def base_url() -> str:
    import wandb

    return wandb.setup().settings.base_url


def logged_in() -> bool:
    import wandb

    try:
        return bool(wandb.login(prompt=False, verify=False))
    except (wandb.errors.Error, ValueError):  # a malformed key
        return False


def reachable() -> bool:
    """W&B's own client would retry a dead server for minutes."""
    request = urllib.request.Request(
        f"{base_url()}/graphql", b'{"query": "{__typename}"}', {"Content-Type": "application/json"}
    )
    try:
        urllib.request.urlopen(request, timeout=_PROBE_SECONDS).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except OSError as error:
        # A certificate that Python does not know still proves that the server answers.
        return "CERTIFICATE" in str(error)
    return True


def prepare_client() -> None:
    import wandb

    wandb.setup(wandb.Settings(silent=True))


def start(
    folder: Path,
    identity: Mapping[str, Any],
    config: Mapping[str, Any],
    mode: str,
    finish_seconds: float = _FINISH_SECONDS,
) -> Any:
    """`identity` holds the run's id, name, project, entity, group and tags."""
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        init_timeout=_INIT_SECONDS if mode == "online" else 60,
        finish_timeout=finish_seconds,
        finish_timeout_raises=True,
        # W&B's metadata holds the raw command line and git remote, which can carry credentials.
        x_disable_meta=True,
        x_save_requirements=False,
        disable_git=True,
        disable_code=True,
        disable_job_creation=True,
    )
    run = wandb.init(
        dir=folder,
        config=dict(config),
        notes=config.get("notes"),
        mode=mode,  # type: ignore[arg-type]
        resume="allow" if mode == "online" else None,
        reinit="create_new",
        settings=settings,
        **{key: identity.get(key) or None for key in ("id", "name", "project", "entity", "group", "tags", "job_type")},
    )
    if run.resumed:  # the server's config would otherwise win over a changed setting
        run.config.update(dict(config), allow_val_change=True)
    # W&B's own step only counts rows. Charts use ours, which survives a resume.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run


def finish(run: Any, status: str, summary: Mapping[str, Any]) -> bool:
    """Whether everything was handed over in time."""
    best = summary.get("best") or {}
    scores = {f"best/{name}": value for name, value in best.get("metrics", {}).items()}
    run.summary.update({"status": status} | ({"best/step": best["step"]} if best else {}) | scores)
    try:
        run.finish(exit_code=int(status in (Status.DIVERGED, Status.FAILED)))
    except TimeoutError:
        return False
    return True


def project_name(configured: str | None) -> str:
    return configured or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT
