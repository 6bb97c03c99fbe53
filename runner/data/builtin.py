"""Readers of the small public data sets."""

import gzip
import logging
import math
import os
import pickle
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from runner.data.splits import Source, Split
from runner.data.tensors import TensorSplit
from runner.errors import UserError

log = logging.getLogger(__name__)

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def digits() -> Source:
    # Reading scikit-learn's file directly saves the second that importing it takes.
    spec = find_spec("sklearn")
    file = Path(spec.origin).parent / "datasets/data/digits.csv.gz" if spec and spec.origin else None
    if file and file.is_file():
        table = np.loadtxt(file, delimiter=",")
        pixels, labels = table[:, :-1], table[:, -1]
    else:
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
    images = np.rint(pixels.reshape(-1, 1, 8, 8) * 255 / 16).astype(np.uint8)
    return Source({"train": _split(images, labels, [str(digit) for digit in range(10)])})


def fashion_mnist(root: str | None) -> Source:
    from torchvision.datasets import FashionMNIST

    home = Path(root) if root else _download_folder()
    places = (
        [home, home / "raw", home / "FashionMNIST/raw"] if root else [DEBIAN_FASHION_MNIST, home / "FashionMNIST/raw"]
    )
    stems = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    folder = next((place for place in places if all(_idx_file(place, stem) for stem in stems)), None)
    if folder is None:
        _download(FashionMNIST, home, "its four idx files (Debian's package dataset-fashion-mnist has them)")
        folder = home / "FashionMNIST/raw"
    arrays = [_read_idx(_idx_file(folder, stem) or folder / stem) for stem in stems]
    splits: dict[str, Split] = {}
    for name, images, labels in [("train", arrays[0], arrays[1]), ("test", arrays[2], arrays[3])]:
        if len(images) != len(labels):
            raise UserError(f"{folder}: the {name} split has {len(images)} images but {len(labels)} labels.")
        splits[name] = _split(images[:, None], labels, FashionMNIST.classes)
    return Source(splits)


def cifar10(root: str | None) -> Source:
    from torchvision.datasets import CIFAR10

    return _cifar(CIFAR10, root, "labels")


def cifar100(root: str | None) -> Source:
    from torchvision.datasets import CIFAR100

    return _cifar(CIFAR100, root, "fine_labels")


def _cifar(kind: Any, root: str | None, label_key: str) -> Source:
    home = Path(root) if root else _download_folder()
    folder = home if (home / kind.meta["filename"]).is_file() else home / kind.base_folder
    parts = {"train": [name for name, _ in kind.train_list], "test": [name for name, _ in kind.test_list]}
    if not all((folder / name).is_file() for name in [kind.meta["filename"], *parts["train"], *parts["test"]]):
        _download(kind, home, f"{kind.filename} or the unpacked {kind.base_folder}")
        folder = home / kind.base_folder
    classes = _read_pickle(folder / kind.meta["filename"])[kind.meta["key"]]
    splits: dict[str, Split] = {}
    for split, names in parts.items():
        batches = [_read_pickle(folder / name) for name in names]
        images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        splits[split] = _split(images, np.concatenate([batch[label_key] for batch in batches]), classes)
    return Source(splits)


def _split(images: np.ndarray, labels: np.ndarray, classes: list[str]) -> TensorSplit:
    return TensorSplit(torch.tensor(images), labels.astype(np.int64), list(classes))


def _download_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vision-runner"


def _download(kind: Any, home: Path, wanted: str) -> None:
    log.info(f"{kind.__name__} is not in {home}; downloading it there.")
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".download.lock"):  # ranks and parallel jobs arrive together
            kind(str(home), download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{kind.__name__} is not in {home} and could not be downloaded ({' '.join(str(error).split())}). "
            f"Set data.root to a folder that holds {wanted}."
        ) from error


def _idx_file(folder: Path, stem: str) -> Path | None:
    return next((file for file in (folder / stem, folder / f"{stem}.gz") if file.is_file()), None)


def _read_idx(file: Path) -> np.ndarray:
    try:
        raw = file.read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4).tolist()
        return np.frombuffer(raw, np.uint8, count=math.prod(shape), offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise UserError(f"{file} is damaged or cut short ({error}). Fetch it again.") from error


class _ArraysOnly(pickle.Unpickler):
    """CIFAR is published as pickles, and a pickle could otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        )
        if not arrays and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)


def _read_pickle(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            return _ArraysOnly(stream, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError, ValueError) as error:
        raise UserError(f"{file} is not a CIFAR file ({error}). Fetch it again.") from error
