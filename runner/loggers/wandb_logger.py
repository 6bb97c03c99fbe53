"""The W&B logger, and `sync`, which rebuilds a W&B run from the local record.

meta.json's "wandb" entry says what the server holds under the run's id. "uploaded" is None if nothing
was ever sent, and otherwise {"rows", "digest", "clean"}: the first `rows` rows of the history, with that
digest. While a process is sending, "clean" is false, because a kill leaves the server's state unknown.
"""

import hashlib
import io
import json
import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from runner.errors import RunError, UserError
from runner.loggers import wandb_client
from runner.metrics import Metrics
from runner.storage.directory import RunDirectory
from runner.terminal import command

log = logging.getLogger(__name__)

UNREACHABLE_MARK = ".wandb-unreachable"  # in a sweep's folder, so that only one of its jobs waits


class WandbLogger:
    def __init__(
        self,
        run_dir: Path,
        run_name: str,
        config: Mapping[str, Any],
        project: str | None,
        entity: str | None,
        group: str | None,
        tags: Sequence[str],
        mode: str,
        sweep_dir: Path | None = None,
    ) -> None:
        self._directory = RunDirectory(run_dir)
        self._mark = sweep_dir / UNREACHABLE_MARK if sweep_dir else None
        self._state = self._directory.meta().get("wandb") or {"id": _new_id(), "uploaded": None}
        if self._state["uploaded"] is None:  # afterwards the run stays where it is on the server
            self._state |= {"project": wandb_client.project_name(project), "entity": entity}
        self._state |= {
            "name": run_name,
            "group": group or (sweep_dir and sweep_dir.name),
            "tags": list(tags),
        }
        self._state["job_type"] = config.get("role")
        self._tried = self._online = self._clean = False
        self._run: Any = None

        wandb_client.prepare_client()
        if mode == "auto":
            import wandb

            configured = wandb.setup().settings.mode  # WANDB_MODE, or `wandb offline`
            mode = {"dryrun": "offline", "offline": "offline", "disabled": "disabled"}.get(configured, "online")
        why_offline = "" if mode != "online" else self._go_online(config)
        if self._run is None and mode != "disabled":
            # After a failed start the client still holds the id. `sync` needs no offline file.
            if not self._tried:
                self._directory.update_meta(wandb=self._state)
                self._run = wandb_client.start(run_dir, self._state, config, "offline")
            log.info(f"W&B is offline{why_offline}. To upload later: {command('sync', sweep_dir or run_dir)}")

    def _go_online(self, config: Mapping[str, Any]) -> str:
        """Returns the reason if it could not."""
        if not wandb_client.logged_in():
            return " (not logged in: run `wandb login`)"
        if (self._mark and self._mark.exists()) or not wandb_client.reachable():
            self._give_up()
            return " (the server does not answer)"
        rows = self._directory.history.rows()
        unsent = _unsent(self._state, rows)
        self._directory.update_meta(wandb=self._state | {"uploaded": {"clean": False}})
        self._tried = True
        try:
            self._run = wandb_client.start(self._directory.path, self._state, config, "online")
        except Exception as error:
            self._directory.update_meta(wandb=self._state)  # no row was sent
            self._give_up()
            return f" ({str(error).partition(chr(10))[0]})"
        self._online = True
        self._clean = unsent is not None and not _uploaded_by_others(self._state, self._run)
        self._state |= {"entity": self._run.entity, "uploaded": {"clean": False}}
        self._directory.update_meta(wandb=self._state)
        if self._clean:
            for row in unsent or []:
                self._run.log(row)
        log.info(f"W&B: {self._run.url}")
        return ""

    def _give_up(self) -> None:
        if self._mark:
            self._mark.touch()

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._send({"step": step, **metrics})

    def log_images(self, step: int, files: Sequence[Path]) -> None:
        self._send({"step": step}, files)

    def _send(self, row: dict[str, Any], pictures: Sequence[Path] = ()) -> None:
        clean, self._clean = self._clean, False  # if this raises, no more rows will come
        if self._run is not None:
            self._run.log(row | ({"val/predictions": _images(pictures)} if pictures else {}))
        self._clean = clean

    def close(self, status: str) -> None:
        if self._run is None:
            return
        delivered = wandb_client.finish(self._run, status, self._directory.summary())
        if not self._online:
            return
        if not delivered:
            self._give_up()
        if delivered and self._clean:
            receipt = _receipt(self._directory.history.rows(), self._directory.meta(), status)
            self._directory.update_meta(wandb=self._state | {"uploaded": receipt})
        else:
            log.warning(
                f"W&B's copy may have gaps or repeated steps. For a clean one: {command('sync', self._directory.path)}"
            )


def sync(directory: RunDirectory) -> str:
    """Leaves one clean W&B run for this run, and says what that took."""
    meta, summary, rows = directory.meta(), directory.summary(), directory.rows()
    settings = directory.settings()
    options = (settings.get("logger") or {}).get("wandb", {})
    in_sweep = {key: value for key, value in meta.get("sweep", {}).items() if key in ("arm", "role")}
    config = settings | {"choices": meta.get("choices", {})} | in_sweep
    state = meta.get("wandb") or {
        "id": _new_id(),
        "uploaded": None,
        "name": directory.path.name,
        "project": wandb_client.project_name(options.get("project")),
        "entity": options.get("entity"),
        "group": options.get("group") or meta.get("sweep", {}).get("name"),
    }
    unsent = _unsent(state, rows)
    if unsent == [] and state["uploaded"] == _receipt(rows, meta, summary["status"]):
        return "already up to date"

    def begin(identity: dict[str, Any]) -> Any:
        try:
            return wandb_client.start(directory.path, identity, config, "online", finish_seconds=300)
        except Exception as error:
            raise RunError(f"W&B refused {directory.path}: {error}") from error

    run = None if unsent is None else begin(state)
    if run is not None and _uploaded_by_others(state, run):
        with suppress(TimeoutError):
            run.finish()
        run = None
    action = "uploaded"
    if run is None:
        action = f"uploaded as a replacement for {state['id']}, which you can delete"
        state = state | {"id": _new_id(), "replaces": [*state.get("replaces", []), state["id"]]}
        run, unsent = begin(state), rows
    state |= {"entity": run.entity, "uploaded": {"clean": False}}
    directory.update_meta(wandb=state)
    for row in unsent or []:
        run.log(row)
    if pictures := sorted(p for p in (directory.path / "pictures").glob("*.jpg") if not p.is_symlink()):
        run.summary["val/predictions"] = _images(pictures)
    url = run.url
    if not wandb_client.finish(run, summary["status"], summary):
        raise RunError(f"W&B stopped answering while {directory.path} was sent. Repeat the command.")
    directory.update_meta(wandb=state | {"uploaded": _receipt(rows, meta, summary["status"])})
    return f"{action}: {url}"


def require_server() -> None:
    if os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        raise UserError(f"WANDB_MODE={os.environ['WANDB_MODE']} forbids uploads. Unset it for this command.")
    wandb_client.prepare_client()
    if not wandb_client.logged_in():
        raise UserError("You are not logged in to W&B. Run `wandb login`, or set WANDB_API_KEY.")
    if not wandb_client.reachable():
        raise RunError(f"W&B does not answer at {wandb_client.base_url()}. Nothing was changed; try again later.")


def _unsent(state: Mapping[str, Any], rows: list[Metrics]) -> list[Metrics] | None:
    """The rows that would complete the server's copy, or None if it is no prefix of the history."""
    uploaded = state["uploaded"]
    if uploaded is None:
        return rows
    if uploaded["clean"] and uploaded["digest"] == _digest(rows[: uploaded["rows"]]):
        return rows[uploaded["rows"] :]
    return None


def _uploaded_by_others(state: Mapping[str, Any], run: Any) -> bool:
    """`wandb sync` sends the offline files as they are, repeated steps included."""
    return state["uploaded"] is None and run.resumed and run.step > 0


def _receipt(rows: list[Metrics], meta: Mapping[str, Any], status: str) -> dict[str, Any]:
    arm = meta.get("sweep", {}).get("arm")
    return {"clean": True, "rows": len(rows), "digest": _digest(rows), "status": status, "arm": arm}


def _digest(rows: list[Metrics]) -> str:
    return hashlib.sha256(json.dumps(rows, sort_keys=True).encode()).hexdigest()[:16]


def _images(files: Sequence[Path]) -> list[Any]:
    import wandb

    pictures = [Image.open(io.BytesIO(file.read_bytes())) for file in files]
    # W&B shows every picture of a list at the size of the first.
    size = max(picture.width for picture in pictures), max(picture.height for picture in pictures)
    return [
        wandb.Image(ImageOps.pad(picture, size, color="white"), caption=file.stem, file_type="jpg")
        for picture, file in zip(pictures, files, strict=True)
    ]


def _new_id() -> str:
    return secrets.token_hex(6)  # not from `random`, which training seeds
