"""The W&B logger."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.loggers import wandb_client
from runner.loggers.wandb_identity import config_for, identity_of, replacement_of
from runner.loggers.wandb_upload import Upload, images_of, lines_of, show_mistakes, unsent_rows
from runner.storage.directory import RunDirectory
from runner.storage.mistakes import Mistake, write_mistakes
from runner.terminal import command

log = logging.getLogger(__name__)

UNREACHABLE_MARK = ".wandb-unreachable"  # in a sweep's folder, so that only one of its jobs waits
_SILENT = "the server does not answer"
_SECONDS_IN_ALL = 25
_SECONDS_TO_START = 12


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
        name: str | None = None,
        job_type: str | None = None,
        log_model: bool = False,
        images: bool = False,
    ) -> None:
        self._directory, self._log_model, self._images = RunDirectory(run_dir), log_model, images
        self._mark = sweep_dir / UNREACHABLE_MARK if sweep_dir else None
        options = {"project": project, "entity": entity, "group": group, "tags": list(tags), "name": name}
        options |= {"job_type": job_type, "notes": config.get("notes")}
        sweep = {"name": sweep_dir.name, "role": config.get("role")} if sweep_dir else {}
        saved = self._directory.meta().get("wandb")
        self._identity = identity_of(saved, options, run_name, sweep)
        self._upload: Upload | None = None
        self._offline: Any = None
        self._tried = False

        configured = wandb_client.client_settings().mode  # WANDB_MODE, or `wandb offline`
        if mode == "auto":
            mode = {"dryrun": "offline", "offline": "offline", "disabled": "disabled"}.get(configured, "online")
        if mode == "disabled":
            return
        why = self._go_online(config, bool(saved or self._identity.get("sweep"))) if mode == "online" else ""
        if self._upload is None:
            self._directory.update_meta(wandb=self._identity)
            if not self._tried:  # after a failed start the client still holds the id. `sync` needs no offline file
                sent = config_for(self._identity, config)
                self._offline = wandb_client.start(run_dir, self._identity, sent, "offline", 60, 10)
            log.info(
                f"W&B is offline{f' ({why})' * bool(why)}. To upload later: {command('sync', sweep_dir or run_dir)}"
            )

    def _go_online(self, config: Mapping[str, Any], may_be_there: bool) -> str:
        """Returns the reason if it could not."""
        if forbidding := wandb_client.forbidding_variable():
            return f"{forbidding} forbids uploads"
        if not wandb_client.logged_in():
            return "not logged in: run `wandb login`"
        seconds = float(os.environ.get("WANDB_INIT_TIMEOUT") or _SECONDS_TO_START)
        patience = wandb_client.Patience(_SECONDS_IN_ALL - _SECONDS_TO_START + seconds)
        if self._mark and self._mark.exists():
            return self._mark.read_text(encoding="utf-8") or _SILENT
        with patience.spending():
            answers = wandb_client.reachable()
        if not answers:
            return self._give_up(_SILENT)
        try:
            rows = self._directory.history.rows()
            lines = lines_of(self._identity, patience, seconds) if may_be_there else None
            unsent = unsent_rows(self._identity, rows, lines)
            if unsent is None and (lines is None or not rows):  # deleted or moved; or nothing of it is ours
                self._identity, lines, unsent = replacement_of(self._identity), None, rows
            seconds = max(1, min(seconds, patience.left - 10))  # the client overruns it by that much
            self._tried = True
            self._upload = Upload(self._directory, self._identity, config, lines, unsent, patience, seconds)
        except Exception as error:
            return self._give_up(str(error).partition("\n")[0] or _SILENT)
        log.info(f"W&B: {self._upload.url}")
        return ""

    def _give_up(self, why: str) -> str:
        if self._mark:
            self._mark.write_text(why, encoding="utf-8")
        return why

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self._send(lambda: {"step": step, **metrics})

    def log_images(self, step: int, files: Sequence[Path]) -> None:
        if self._images:
            self._send(lambda: {"step": step, "val/predictions": images_of(files)})

    def show_mistakes(self, make: Callable[[], Iterable[Mistake]]) -> None:
        if self._upload or self._offline:
            write_mistakes(self._directory.path, make())  # also for a later `sync` that is asked for them
        if not self._images:
            return
        if self._upload:
            self._upload.show_mistakes()
        elif self._offline:
            show_mistakes(self._offline, self._directory.path)

    def _send(self, make_row: Callable[[], dict[str, Any]]) -> None:
        if self._upload:
            self._upload.send(make_row)
        elif self._offline:
            self._offline.log(make_row())

    def close(self, status: str) -> None:
        if self._offline:
            wandb_client.finish(self._offline, status, self._directory.summary())
        if not self._upload:
            return
        try:
            lack = self._upload.finish(status, self._log_model, self._images)
        except TimeoutError:
            self._give_up(_SILENT)
            lack = "was not finished in time"
        if lack:
            log.warning(f"W&B's copy {lack}. For a whole one: {command('sync', self._directory.path)}")
