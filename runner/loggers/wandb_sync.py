"""`sync`, which makes a run's copy on W&B whole from the local record."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from runner.errors import RunError
from runner.loggers import wandb_client
from runner.loggers.wandb_identity import changed, identity_of, is_copy, replacement_of, separated, settled
from runner.loggers.wandb_upload import Upload, images_of, is_anothers, unsent_rows, whole_receipt
from runner.storage.authorship import Authorship
from runner.storage.directory import RunDirectory
from runner.storage.records import Receipt, WandbRun

_SECONDS_IN_ALL = 1800  # A long history may be on its way.


def sync(directory: RunDirectory, changes: Mapping[str, Any], force: bool) -> str:
    """Leaves one whole W&B run for this run, and says what that took. `changes` are options of the logger."""
    meta, settings, status = directory.meta(), directory.settings(), directory.summary().status
    options, name = (settings.get("logger") or {}).get("wandb", {}), directory.path.name
    sweep, role = (meta.sweep.name, meta.sweep.role) if meta.sweep else (None, None)
    saved = meta.wandb or identity_of(None, options, name, sweep, role)
    saved = changed(saved, {"notes": saved.notes or settings.get("notes")}, "")
    identity = changed(saved, changes, name if sweep else "")
    log_model, images = (changes.get(key, options.get(key, False)) for key in ("log_model", "images"))
    patience, seconds = wandb_client.Patience(_SECONDS_IN_ALL), wandb_client.client_settings().init_timeout

    rows, receipt = directory.rows(), saved.uploaded
    try:
        held = None if force else wandb_client.Server(patience, seconds).held(identity)
        lines, is_taken = held.lines if held else None, is_anothers(identity, held)
        unsent = None if force else unsent_rows(receipt, rows, lines)
        whole = whole_receipt(directory, status, log_model, images)
        if unsent == [] and not is_taken and identity == saved and receipt and _covers(receipt, whole):
            directory.update_meta(wandb=replace(identity, uploaded=replace(receipt, clean=True)))
            return "already up to date"
        action = "uploaded"
        if is_taken or is_copy(identity, directory.path):
            identity, lines, unsent = separated(identity, directory.path), None, rows
        elif unsent is None:
            advice = ", which you can delete" if _is_spoilt(saved, held) else ""
            action += f" as a replacement for {saved.id}{advice}"
            identity, lines, unsent = replacement_of(identity), None, rows
        upload = Upload(directory, settled(identity, directory.path), lines, unsent, patience, seconds)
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


def _is_spoilt(identity: WandbRun, held: wandb_client.Held | None) -> bool:
    """Returns whether this folder was the last to write to the server's run, and left it with gaps or repeats."""
    receipt = identity.uploaded
    if not (held and held.lines and receipt and held.label("upload_id") in identity.uploads):
        return False
    return receipt.digest is None or held.lines != receipt.lines


def _drawn_pictures(directory: RunDirectory) -> list[Path]:
    """Returns the pictures that the run drew, without any that the user has put beside them."""
    files, training = sorted((directory.path / "pictures").glob("[0-9]_*.jpg")), Authorship("training")
    return list(filter(training.is_ours, files)) or list(filter(training.predates_record, files))


def _covers(sent: Receipt, wanted: Receipt) -> bool:
    """Returns whether all that is wanted was sent. A model or pictures that nobody asks for may be there too."""
    has_extras = wanted.model in (None, sent.model) and (sent.images or not wanted.images)
    return has_extras and (sent.digest, sent.status, sent.arm) == (wanted.digest, wanted.status, wanted.arm)
