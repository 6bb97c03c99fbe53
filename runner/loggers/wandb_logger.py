"""The W&B logger."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.loggers import wandb_client
from runner.loggers.wandb_identity import identity_of, replacement_of, separated, settled
from runner.loggers.wandb_labels import config_of
from runner.loggers.wandb_sweep import UNREACHABLE_MARK
from runner.loggers.wandb_upload import ClientRun, Upload, images_of, is_anothers, unsent_rows
from runner.storage.directory import RunDirectory
from runner.storage.mistakes import Mistake, write_mistakes
from runner.terminal import command

log = logging.getLogger(__name__)

_SILENT = "the server does not answer"
_SECONDS_IN_ALL = 25
_SECONDS_TO_START = 12


class WandbLogger:
    def __init__(
        self, run_dir: Path, run_name: str, config: Mapping[str, Any], sweep_dir: Path | None, **options: Any
    ) -> None:
        """`options` are the keys of conf/logger/wandb.yaml."""
        self._directory, self._log_model, self._images = RunDirectory(run_dir), options["log_model"], options["images"]
        self._mark = sweep_dir / UNREACHABLE_MARK if sweep_dir else None
        saved, sweep = self._directory.meta().wandb, sweep_dir.name if sweep_dir else None
        options["notes"] = config.get("notes")
        self._identity = settled(identity_of(saved, options, run_name, sweep, config.get("role")), run_dir)
        self._run: ClientRun | None = None
        self._tried = False

        mode = wandb_client.chosen_mode(options["mode"])
        why = self._go_online(bool(saved or self._identity.sweep)) if mode == "online" else ""
        if self._run or mode == "disabled":
            return
        self._directory.update_meta(wandb=self._identity)
        if not self._tried:  # After a failed start the client still holds the id, and `sync` needs no offline file.
            offline = wandb_client.start(run_dir, self._identity, config_of(self._directory), "offline", 60, 10)
            self._run = ClientRun(self._directory, offline)
        reason = f" ({why})" if why else ""
        log.info(f"W&B is offline{reason}. To upload later: {command('sync', sweep_dir or run_dir)}")

    @property
    def has_history(self) -> bool:
        """Whether it has sent the rows that the run began with, as it does online."""
        return isinstance(self._run, Upload)

    def _go_online(self, may_be_there: bool) -> str:
        """Returns the reason if it could not."""
        if forbidding := wandb_client.forbidding_variable():
            return f"{forbidding} forbids uploads"
        if not wandb_client.logged_in():
            return "not logged in: run `wandb login`"
        if self._mark and self._mark.exists():
            return self._mark.read_text(encoding="utf-8") or _SILENT
        seconds = float(os.environ.get("WANDB_INIT_TIMEOUT") or _SECONDS_TO_START)
        patience = wandb_client.Patience(_SECONDS_IN_ALL - _SECONDS_TO_START + seconds)
        with patience.spending():
            if not wandb_client.reachable():
                return self._give_up(_SILENT)
        try:
            rows = self._directory.history.rows()
            held = wandb_client.Server(patience, seconds).held(self._identity) if may_be_there else None
            if is_anothers(self._identity, held):
                self._identity, held = separated(self._identity, self._directory.path), None
            lines = held.lines if held else None
            unsent = unsent_rows(self._identity.uploaded, rows, lines)
            if unsent is None and (lines is None or not rows):  # The copy is gone, or none of it is this run's.
                self._identity, lines, unsent = replacement_of(self._identity), None, rows
            seconds = max(1, min(seconds, patience.left - 10))  # The client overruns its limit by that much.
            self._tried = True
            self._run = Upload(self._directory, self._identity, lines, unsent, patience, seconds)
        except Exception as error:
            return self._give_up(str(error).partition("\n")[0] or _SILENT)
        log.info(f"W&B: {self._run.url}")
        return ""

    def _give_up(self, why: str) -> str:
        if self._mark:
            self._mark.write_text(why, encoding="utf-8")
        return why

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        if self._run:
            self._run.send(lambda: {"step": step, **metrics})

    def log_images(self, step: int, files: Sequence[Path]) -> None:
        if self._run and self._images:
            self._run.send(lambda: {"step": step, "val/predictions": images_of(files)})

    def show_mistakes(self, make: Callable[[], Iterable[Mistake]]) -> None:
        if self._run:
            write_mistakes(self._directory.path, make())  # A later `sync` may be asked for them.
            if self._images:
                self._run.show_mistakes()

    def close(self, status: str) -> None:
        try:
            lack = self._run.finish(status, self._log_model, self._images) if self._run else ""
        except TimeoutError:
            self._give_up(_SILENT)
            lack = "was not finished in time"
        if lack:
            log.warning(f"W&B's copy {lack}. For a whole one: {command('sync', self._directory.path)}")
