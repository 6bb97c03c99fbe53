"""Reads CIFAR's pickled batches."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.splits import Source, Split
from runner.errors import UserError
from runner.formats.downloads import download, download_folder
from runner.tasks.classification.tensors import TensorSplit


def cifar10(root: str | None) -> Source:
    from torchvision.datasets import CIFAR10

    return _cifar(CIFAR10, root, "labels")


def cifar100(root: str | None) -> Source:
    from torchvision.datasets import CIFAR100

    return _cifar(CIFAR100, root, "fine_labels")


def _cifar(kind: Any, root: str | None, label_key: str) -> Source:
    home = Path(root) if root else download_folder()
    folder = home if (home / kind.meta["filename"]).is_file() else home / kind.base_folder
    parts = {"train": [name for name, _ in kind.train_list], "test": [name for name, _ in kind.test_list]}
    if not all((folder / name).is_file() for name in [kind.meta["filename"], *parts["train"], *parts["test"]]):
        download(kind, home, f"{kind.filename} or the unpacked {kind.base_folder}")
        folder = home / kind.base_folder
    classes = _read_pickle(folder / kind.meta["filename"])[kind.meta["key"]]
    splits: dict[str, Split] = {}
    for split, names in parts.items():
        batches = [_read_pickle(folder / name) for name in names]
        images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
        splits[split] = TensorSplit.of(images, np.concatenate([batch[label_key] for batch in batches]), classes)
    return Source(splits)


class _ArraysOnly(pickle.Unpickler):
    """CIFAR is published as pickles, and a pickle could otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not arrays and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)


def _read_pickle(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            return _ArraysOnly(stream, encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError, ValueError) as error:
        raise UserError(f"{file} is not a CIFAR file ({error}). Fetch it again.") from error
