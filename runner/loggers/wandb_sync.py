"""`sync`, which makes a run's copy on W&B whole from the local record."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.config.secrets import redact
from runner.errors import RunError
from runner.loggers import wandb_client
from runner.loggers.wandb_identity import PLACE, Identity, identity_of, replacement_of
from runner.loggers.wandb_upload import Upload, contents_of, lines_of, unsent_rows
from runner.storage.authorship import Authorship
from runner.storage.directory import RunDirectory

_SECONDS_IN_ALL = 1800  # a large model may be on its way
_EXTRAS = ("log_model", "images")  # the options that send more than numbers and settings


def sync(directory: RunDirectory, changes: Mapping[str, Any], force: bool) -> str:
    """Leaves one whole W&B run for this run, and says what that took. `changes` are options of the logger."""
    meta, settings, status = directory.meta(), directory.settings(), directory.summary()["status"]
    options, sweep = (settings.get("logger") or {}).get("wandb", {}), meta.get("sweep", {})
    config = settings | {"choices": meta.get("choices", {})} | {k: v for k, v in sweep.items() if k in ("arm", "role")}
    recorded = meta.get("wandb") or identity_of(None, options, directory.path.name, sweep)
    saved = redact({"notes": settings.get("notes")} | recorded)
    identity = _changed(saved, changes, directory.path.name if sweep else "")
    log_model, images = (changes.get(key, options.get(key, False)) for key in _EXTRAS)
    patience, seconds = wandb_client.Patience(_SECONDS_IN_ALL), wandb_client.client_settings().init_timeout

    rows, receipt = directory.rows(), saved["uploaded"] or {}
    try:
        lines = None if force else lines_of(identity, patience, seconds)
        unsent = None if force else unsent_rows(identity, rows, lines)
        is_same = all(
            receipt.get(key) == value
            for key, value in contents_of(directory, status, log_model, images).items()
            if value or key not in ("model", "images")
        )
        if unsent == [] and is_same and identity == saved:
            directory.update_meta(wandb=identity | {"uploaded": receipt | {"clean": True}})
            return "already up to date"
        action = "uploaded"
        if unsent is None:
            action += f" as a replacement for {saved['id']}{', which you can delete' * bool(lines)}"
            identity, lines, unsent = replacement_of(identity), None, rows
        upload = Upload(directory, identity, config, lines, unsent, patience, seconds)
    except Exception as error:
        raise RunError(
            f"W&B refused {directory.path}: {str(error) or 'no answer in time'}\nlogger.wandb.entity=NAME or "
            "logger.wandb.project=NAME sends it elsewhere, and --force under a new id."
        ) from error
    if images:
        if pictures := _drawn_pictures(directory):
            upload.show(pictures)
        upload.show_mistakes()
    try:
        lack = upload.finish(status, log_model, images)
    except TimeoutError:
        raise RunError(f"W&B stopped answering while {directory.path} was sent. Repeat the command.") from None
    if lack:
        raise RunError(
            f"W&B's copy of {directory.path} {lack}. Check that you may write there, and repeat the command."
        )
    return f"{action}: {upload.url}"


def _drawn_pictures(directory: RunDirectory) -> list[Path]:
    """Returns the pictures that the run drew, without any that the user has put beside them."""
    files, training = sorted((directory.path / "pictures").glob("[0-9]_*.jpg")), Authorship("training")
    return list(filter(training.is_ours, files)) or list(filter(training.predates_record, files))


def _changed(identity: Identity, changes: Mapping[str, Any], job: str) -> Identity:
    changed = identity | {key: value for key, value in changes.items() if key not in _EXTRAS}
    if job and changes.get("name"):
        changed["name"] = f"{changes['name']} {job}"
    if any(changed[key] != identity[key] for key in PLACE):  # a W&B sweep stays in its project
        changed.pop("sweep", None)
    return redact(changed)
