"""Finds the local weights that a config names, and digests them."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from runner.config.tree import Settings, flatten, under
from runner.storage.files import hash_of
from runner.storage.ingredients import Ingredients

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".npz", ".npy", ".pkl", ".tar", ".onnx")
_IN_A_HUGGING_FACE_FOLDER = ("config.json", "*processor_config.json", "*.safetensors", "pytorch_model*.bin")


def weight_digests(settings: Settings, cwd: str) -> dict[str, str]:
    """Returns a digest for each key that names weights on this disk, and leaves out files that are gone."""
    digests = {}
    for key, value in flatten(settings).items():
        is_replaced = key == "model.pretrained" and settings.get("init_from")
        if isinstance(value, str) and value and under(key, "init_from", "model", "task") and not is_replaced:
            with suppress(OSError, ValueError):  # Most values are no paths.
                if files := _files_behind(key, value, cwd):
                    digests[key] = hashlib.sha256(b"".join(map(_digest_of, files))).hexdigest()[:16]
    return digests


def same_weights(recorded: Ingredients, settings: Settings) -> list[str]:
    """Returns the keys that name the very weights that a run was made with, wherever they lie now."""
    today = weight_digests(settings, os.getcwd())
    return [key for key in today if any(sources.weights.get(key) == today[key] for sources in recorded.accepted)]


def _files_behind(key: str, value: str, cwd: str) -> list[Path]:
    path = Path(cwd, os.path.expanduser(value.removeprefix("local-dir:")))  # The prefix is timm's.
    if path.is_file():
        return [path] if key in ("init_from", "model.pretrained") or path.suffix in _SUFFIXES else []
    if (path / "config.json").is_file():
        return sorted(file for pattern in _IN_A_HUGGING_FACE_FOLDER for file in path.glob(pattern) if file.is_file())
    # A run gives its best weights, or its last if it has no best.
    return [file for file in (path / "checkpoints/best.pt", path / "checkpoints/last.pt") if file.is_file()][:1]


def _digest_of(file: Path) -> bytes:
    status = file.stat()
    return _content_digest(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _content_digest(file: Path, stamp: tuple[int, ...]) -> bytes:
    """The `stamp` changes with the file, so a sweep reads large weights only once."""
    return hash_of(file)
