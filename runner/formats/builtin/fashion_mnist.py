"""Reads Fashion-MNIST's idx files."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from runner.data.splits import Source, Split
from runner.errors import UserError
from runner.formats.downloads import download, download_folder
from runner.tasks.classification.tensors import TensorSplit

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(root: str | None) -> Source:
    from torchvision.datasets import FashionMNIST

    home = Path(root) if root else download_folder()
    places = [*([home, home / "raw"] if root else [DEBIAN_FASHION_MNIST]), home / "FashionMNIST/raw"]
    stems = [f"{part}-{kind}-ubyte" for part in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    folder = next((place for place in places if all(_idx_file(place, stem) for stem in stems)), None)
    if folder is None:
        download(FashionMNIST, home, "its four idx files (Debian's package dataset-fashion-mnist has them)")
        folder = home / "FashionMNIST/raw"
    arrays = [_read_idx(_idx_file(folder, stem) or folder / stem) for stem in stems]
    splits: dict[str, Split] = {}
    for name, images, labels in [("train", arrays[0], arrays[1]), ("test", arrays[2], arrays[3])]:
        if len(images) != len(labels):
            raise UserError(f"{folder}: the {name} split has {len(images)} images but {len(labels)} labels.")
        splits[name] = TensorSplit.of(images[:, None], labels, FashionMNIST.classes)
    return Source(splits)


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
