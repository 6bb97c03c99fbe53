"""What a run writes by itself, and what is said when a disk or another program refuses a write."""

import errno
import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from runner.data.features import FeatureCache
from runner.errors import RunError, explained, using_cache
from runner.models.classifiers import torchvision_state
from runner.models.hub import asking_the_hub
from runner.models.weights import Weights
from runner.storage import files
from runner.storage.authorship import RECORD
from runner.storage.mistakes import read_mistakes, write_mistakes
from support import TINY_DETECTOR, train, trained


def failure(number, *file):
    return OSError(number, os.strerror(number), *file)


@pytest.mark.parametrize(
    ("platform", "refusals", "saved"), [("win32", 3, True), ("win32", 99, False), ("linux", 1, False)]
)
def test_windows_waits_for_a_viewer_to_let_go(monkeypatch, platform, refusals, saved):
    file, replace, held = Path("report.html"), os.replace, iter(range(refusals))
    file.write_bytes(b"old")

    def replace_unless_held(source, target):
        if next(held, None) is not None:
            raise failure(errno.EACCES)
        replace(source, target)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(os, "replace", replace_unless_held)
    if saved:
        files.write_atomically(file, b"new")
    else:
        with pytest.raises(PermissionError):
            files.write_atomically(file, b"new")
    assert file.read_bytes() == (b"new" if saved else b"old") and os.listdir() == [file.name]


def test_saving_mistakes_spares_the_users_files():
    run, mistakes = trained().path, [(f"{index}.png", "wrong", b"picture %d" % index) for index in range(3)]
    folder = run / "mistakes"
    folder.mkdir()
    for name in ("notes.txt", "7.jpg"):
        (folder / name).write_text("mine")
    write_mistakes(run, mistakes)
    write_mistakes(run, mistakes[2:])
    assert read_mistakes(run) == mistakes[2:]
    assert sorted(os.listdir(folder)) == ["0.jpg", "7.jpg", "notes.txt", "table.json"]

    (run / RECORD).unlink()  # This is how an earlier release left it.
    write_mistakes(run, mistakes)
    assert read_mistakes(run) == mistakes
    (folder / "0.jpg").write_text("mine")
    write_mistakes(run, mistakes)
    assert {(folder / name).read_text() for name in ("notes.txt", "7.jpg", "0.jpg")} == {"mine"}


def test_a_run_redraws_its_pictures_but_not_an_edited_one():
    run = train("trainer.epochs=2", "trainer.stop_after_steps=5", base=TINY_DETECTOR)
    edited, *others = sorted(run.path.glob("pictures/*.jpg"))
    edited.write_text("mine")
    for file in others:
        os.utime(file, (0, 0))
    train("trainer.epochs=2", base=TINY_DETECTOR)
    assert edited.read_text() == "mine" and others and all(file.stat().st_mtime for file in others)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_only_a_runs_file_gets_advice_about_checkpoints(number):
    error = explained(failure(number, "/cache/index"))
    assert isinstance(error, RunError) and "/cache/index" in str(error)
    assert "checkpoints" not in str(error) and "output_root" not in str(error)


def test_a_full_or_blocked_cache_of_weights_is_named(monkeypatch):
    Path("blocked").touch()
    monkeypatch.setenv("TORCH_HOME", "blocked")
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("nothing may be downloaded"))
    with pytest.raises(RunError, match=r"blocked.*TORCH_HOME"):
        Weights("resnet18", lambda: torchvision_state("resnet18", weights="DEFAULT"), None).download()

    wrapped = OSError("PermissionError when downloading")
    wrapped.__cause__ = failure(errno.EACCES, "hub/models")
    quoted = RuntimeError(f"Data processing error: {os.strerror(errno.ENOSPC)} (os error {errno.ENOSPC})")
    for error, number in [(failure(errno.ENOSPC), errno.ENOSPC), (wrapped, errno.EACCES), (quoted, errno.ENOSPC)]:
        with (
            pytest.raises(RunError, match=f"{constants.HF_HUB_CACHE}.*{os.strerror(number)}.*HF_HOME"),
            asking_the_hub(),
        ):
            raise error
    with pytest.raises(PermissionError), using_cache("cache", "HF_HOME"):
        raise failure(errno.EPERM)  # A firewall refuses a connection like this.


def test_a_blocked_feature_cache_is_told_from_a_damaged_one(caplog):
    Path("blocked").write_text("This is no database, and no folder either." * 10)
    for file in ("blocked/features.db", "blocked"):
        FeatureCache(Path(file), b"", 1)
    assert ["XDG_CACHE_HOME" in record.getMessage() for record in caplog.records] == [True, False]
