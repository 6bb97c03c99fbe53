"""Uploads a finished run's best checkpoint, and keeps that file for as long as W&B lacks it."""

import logging
import signal
import time
from concurrent.futures import wait
from pathlib import Path
from typing import Any

from runner.config.tree import get
from runner.loggers.wandb_client import in_background
from runner.signals import handling
from runner.storage.directory import RunDirectory
from runner.storage.records import Best

log = logging.getLogger(__name__)

_SECONDS_STALLED = 60
_SECONDS_BETWEEN_LINES = 10


def checkpoints_to_keep(run: RunDirectory, keep: str) -> str:
    """Returns the value of trainer.keep to apply to a finished run. A model that `sync` could still upload stays."""
    if keep != "none":
        return keep
    options, identity, best = get(run.settings(), "logger.wandb") or {}, run.meta().wandb, run.summary().best
    if not (options.get("log_model") and identity and best and (run.checkpoints / "best.pt").is_file()):
        return keep
    if identity.uploaded and identity.uploaded.model == best.step:
        return keep
    log.info("best.pt is kept in spite of trainer.keep=none, because W&B does not have it yet.")
    return "best"


def upload_model(run: Any, file: Path, best: Best) -> None:
    """Returns once the server has the file. It gives up if no byte moves for a minute, or if it is told to stop."""
    import wandb

    metadata = {"step": best.step, "metric": best.metric, "value": best.value}
    artifact = wandb.Artifact(f"model-{run.id}", "model", metadata=metadata)
    artifact.add_file(str(file), "best.pt", skip_cache=True, policy="immutable")
    size, received = file.stat().st_size, list[int]()
    log.info(f"Uploading best.pt to W&B: {size / 1e6:,.1f} MB.")
    upload = in_background(lambda: run.log_artifact(artifact, aliases=["best"]).wait())
    most, moved_at, said_at = 0, time.monotonic(), time.monotonic()
    with handling(received.append):
        while wait([upload], timeout=0.5).not_done and not received:
            sent, now = _bytes_sent(run), time.monotonic()
            if sent > most:  # An upload that starts over and over makes no progress.
                most, moved_at = sent, now
            if now > moved_at + _SECONDS_STALLED:
                raise TimeoutError(f"its upload stood still for {_SECONDS_STALLED} s")
            if now > said_at + _SECONDS_BETWEEN_LINES:
                log.info(f"Uploading best.pt to W&B: {min(sent, size) / 1e6:,.1f} of {size / 1e6:,.1f} MB.")
                said_at = now
    for number in received:  # It was meant for the whole command.
        signal.raise_signal(number)
    if not upload.done():
        raise TimeoutError("its upload was interrupted")
    upload.result()


def _bytes_sent(run: Any) -> int:
    answer = run._interface.deliver_poll_exit().wait_or(timeout=10)
    return answer.response.poll_exit_response.pusher_stats.uploaded_bytes
