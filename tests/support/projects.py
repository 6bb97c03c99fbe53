"""A user's project, with code, weights and data that the tests edit."""

import sys
from pathlib import Path

import pytest

from support.data import PHOTOS, photo_folder, write_files

OPTIMIZER = """
import torch

def make(params, lr, weight_decay):
    from descent.rates import FACTOR
    return torch.optim.SGD([group | {"lr": lr * FACTOR} for group in params], lr=lr * FACTOR)
"""
PROJECT = ("--config-dir", "own", *PHOTOS, "data.root=set", "trainer.epochs=1", "trainer.channels_last=false")


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    """Forgets the modules that a test imports from its folder, so that the next test can use their names."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    before = set(sys.modules)
    yield
    homes = {name: repr(getattr(sys.modules[name], "__spec__", None)) for name in set(sys.modules) - before}
    for name in [name for name, home in homes.items() if str(tmp_path) in home]:
        del sys.modules[name]


@pytest.fixture
def project(own_modules):
    photo_folder("set", [("train", 3), ("val", 2)])
    write_files(
        {
            "own/optimizer/mine.yaml": "_target_: descent.optimizer.make\nlr: 0.05\nweight_decay: 0.0\n",
            "descent/__init__.py": "",
            "descent/optimizer.py": OPTIMIZER,
            "descent/rates.py": "FACTOR = 1\n",
        }
    )


def edit_the_code(factor=0.5):
    Path("descent/rates.py").write_text(f"FACTOR = {factor}\n")


def mend_a_label(root="set"):
    Path(root, "train/red/0.jpg").rename(Path(root, "train/blue/was-red.jpg"))


def contents(folder="outputs"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
