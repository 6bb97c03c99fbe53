"""`sync`, which makes a run's copy on W&B whole from the local record."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runner.errors import RunError
from runner.loggers import wandb_client
from runner.loggers.wandb_identity import changed, identity_of, replacement_of
from runner.loggers.wandb_upload import Upload, images_of, unsent_rows, whole_receipt
from runner.storage.authorship import Authorship
from runner.storage.directory import RunDirectory
from runner.storage.records import Receipt

_SECONDS_IN_ALL = 1800  # A large model may be on its way.


def sync(directory: RunDirectory, changes: Mapping[str, Any], force: bool) -> str:
    """Leaves one whole W&B run for this run, and says what that took. `changes` are options of the logger."""
    meta, settings, status = directory.meta(), directory.settings(), directory.summary().status
    options, name = (settings.get("logger") or {}).get("wandb", {}), directory.path.name
    config: dict[str, Any] = settings | {"choices": meta.choices}
    sweep = None
    if meta.sweep:
        sweep, config = meta.sweep.name, config | {"arm": meta.sweep.arm, "role": meta.sweep.role}
    saved = meta.wandb or identity_of(None, options, name, sweep, config.get("role"))
    saved = changed(saved, {"notes": saved.notes or settings.get("notes")}, "")
    identity = changed(saved, changes, name if sweep else "")
    log_model, images = (changes.get(key, options.get(key, False)) for key in ("log_model", "images"))
    patience, seconds = wandb_client.Patience(_SECONDS_IN_ALL), wandb_client.client_settings().init_timeout

    rows, receipt = directory.rows(), saved.uploaded
    try:
        lines = None if force else wandb_client.lines_on_server(identity, patience, seconds)
        unsent = None if force else unsent_rows(receipt, rows, lines)
        whole = whole_receipt(directory, status, log_model, images)
        if unsent == [] and identity == saved and receipt and _covers(receipt, whole):
            directory.update_meta(wandb=replace(identity, uploaded=replace(receipt, clean=True)))
            return "already up to date"
        action = "uploaded"
        if unsent is None:
            action += f" as a replacement for {saved.id}" + (", which you can delete" if lines else "")
            identity, lines, unsent = replacement_of(identity), None, rows
        upload = Upload(directory, identity, config, lines, unsent, patience, seconds)
    except Exception as error:
        raise RunError(
            f"W&B refused {directory.path}: {str(error) or 'no answer in time'}\nlogger.wandb.entity=NAME or "
            "logger.wandb.project=NAME sends it elsewhere, and --force under a new id."
        ) from error
    if images:
        if pictures := _drawn_pictures(directory):
            upload.run.summary["val/predictions"] = images_of(pictures)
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


def _covers(sent: Receipt, wanted: Receipt) -> bool:
    """Returns whether all that is wanted was sent. A model or pictures that nobody asks for may be there too."""
    has_extras = wanted.model in (None, sent.model) and (sent.images or not wanted.images)
    return has_extras and (sent.digest, sent.status, sent.arm) == (wanted.digest, wanted.status, wanted.arm)
