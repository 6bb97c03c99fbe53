import gzip
import hashlib
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from sklearn.datasets import load_digits
from torchvision.transforms.v2 import functional as TF

from runner import components
from runner.data.datasets import DRAWS_PER_SAMPLE, View
from runner.data.preprocessing import Preprocessing
from runner.data.subsets import hold_out
from runner.formats.builtin import fashion_mnist
from runner.tasks.classification.tensors import TensorSplit
from support import refused, train

pytestmark = pytest.mark.quick


def test_digits_are_scikit_learns():
    split, reference = components.digits().splits["train"], load_digits()
    assert np.array_equal(np.rint(split.images[:, 0].numpy() * (16 / 255)), reference.images)
    assert np.array_equal(split.targets, reference.target)


def test_the_held_out_split_is_stratified_disjoint_and_fixed():
    whole = components.digits().splits["train"]
    rest, held = hold_out(whole, 0.2)
    assert sorted([*rest.rows, *held.rows]) == list(range(1797))
    assert np.abs(held.class_counts() - 0.2 * whole.class_counts()).max() <= 0.5
    assert held.fingerprint() == hold_out(whole, 0.2)[1].fingerprint()
    assert train("seed=1", name="a").meta["data"] == train("seed=2", name="b").meta["data"]


@pytest.mark.parametrize("channels", [1, 3])
def test_batched_augmentation_equals_torchvision_sample_by_sample(channels):
    torch.manual_seed(0)
    images = torch.randint(256, (64, channels, 6, 6), dtype=torch.uint8)
    preprocessing = Preprocessing("class", channels, 6, mean=(0.5,) * channels, std=(0.25,) * channels)
    view = View(preprocessing, channels_last=True, training=True, augment="basic", flip=True, crop_padding=2)
    draws, indices = torch.rand(64, DRAWS_PER_SAMPLE), np.arange(64)[::-1].copy()
    batch, labels = TensorSplit(images, np.arange(64), []).dataset(view).batch(indices, draws)
    assert labels.tolist() == indices.tolist()
    for got, index, draw in zip(batch, indices, draws, strict=True):
        wanted = TF.crop(TF.pad(images[index], [2]), int(draw[0] * 5), int(draw[1] * 5), 6, 6)
        wanted = TF.horizontal_flip(wanted) if draw[2] < 0.5 else wanted
        torch.testing.assert_close(got, (wanted / 255 - 0.5) / 0.25)


def test_an_evaluation_subset_is_a_count_or_a_fraction():
    sizes = [train(f"data.eval_subset={size}", name=size).meta["data"]["images"]["val"] for size in (50, 0.1)]
    assert sizes == [50, 36]


def write_fashion(folder):
    folder.mkdir()
    for part, count in [("train", 40), ("t10k", 10)]:
        pixels = np.random.RandomState(count).bytes(count * 784)
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">4I", 2051, count, 28, 28) + pixels)
        )
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 2049, count) + bytes(range(10)) * (count // 10))
        )


def md5(file):
    return hashlib.md5(file.read_bytes()).hexdigest()


@pytest.fixture
def mirror(tmp_path):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_fashion_mnist_from_a_root_then_debian_then_a_download(mirror, monkeypatch):
    kind = torchvision.datasets.FashionMNIST
    write_fashion(Path("mirror"))
    monkeypatch.setattr(kind, "mirrors", [mirror + "missing/"])
    monkeypatch.setattr(kind, "resources", [(file.name, md5(file)) for file in Path("mirror").iterdir()])
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FASHION_MNIST", Path("absent"))
    assert "Set data.root" in refused("data=fashion_mnist")

    monkeypatch.setattr(kind, "mirrors", [mirror])
    downloaded = components.fashion_mnist(None).splits["train"]
    assert torch.equal(downloaded.images[:, 0], kind("cache/vision-runner").data)
    assert components.fashion_mnist("mirror").splits["train"].fingerprint() == downloaded.fingerprint()
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FASHION_MNIST", Path("mirror"))
    monkeypatch.setenv("XDG_CACHE_HOME", "unused")
    assert len(train("experiment=fashion_mnist").column("test/top1")) == 1 and not Path("unused").exists()

    Path("mirror/t10k-images-idx3-ubyte.gz").write_bytes(b"\x1f\x8b")
    assert "t10k-images-idx3-ubyte.gz is damaged" in refused("data=fashion_mnist")


@pytest.mark.parametrize(("name", "key"), [("CIFAR10", "labels"), ("CIFAR100", "fine_labels")])
def test_cifar_equals_torchvisions_reading(name, key, mirror, monkeypatch):
    kind = getattr(torchvision.datasets, name)
    folder = Path("mirror", kind.base_folder)
    folder.mkdir(parents=True)
    for index, (file, _) in enumerate(kind.train_list + kind.test_list):
        pixels = np.random.RandomState(index).randint(0, 256, (6, 3072), dtype=np.uint8)
        (folder / file).write_bytes(pickle.dumps({"data": pixels, key: [0, 1] * 3}, protocol=2))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["x", "y"]}))
    with tarfile.open(Path("mirror", kind.filename), "w:gz") as archive:
        archive.add(folder, kind.base_folder)
    for listing in ("train_list", "test_list"):
        monkeypatch.setattr(kind, listing, [(file, md5(folder / file)) for file, _ in getattr(kind, listing)])
    monkeypatch.setattr(kind, "meta", kind.meta | {"md5": md5(folder / kind.meta["filename"])})
    monkeypatch.setattr(kind, "tgz_md5", md5(Path("mirror", kind.filename)))
    monkeypatch.setattr(kind, "url", mirror + kind.filename)

    assert train(f"data={name.lower()}", "data.root=fetched", "data.augment=strong").checkpoint()["classes"] == [
        "x",
        "y",
    ]
    split, reference = getattr(components, name.lower())("fetched").splits["train"], kind("fetched")
    assert (
        np.array_equal(split.images.permute(0, 2, 3, 1), reference.data) and split.targets.tolist() == reference.targets
    )

    (folder / kind.meta["filename"]).write_bytes(pickle.dumps(Path("anything")))
    assert "not a CIFAR file" in refused(f"data={name.lower()}", "data.root=mirror")


@pytest.mark.parametrize(("channels", "channels_last"), [(1, False), (1, True), (3, False), (3, True)])
def test_batches_made_together_equal_those_made_alone_to_the_bit(channels, channels_last):
    torch.manual_seed(0)
    images = torch.randint(256, (600, channels, 24, 24), dtype=torch.uint8)
    preprocessing = Preprocessing("class", channels, 24, mean=(0.31,) * channels, std=(0.27,) * channels)
    view = View(preprocessing, channels_last=channels_last, training=True, augment="basic", flip=True, crop_padding=2)
    dataset, draws = TensorSplit(images, np.arange(600), []).dataset(view), torch.rand(600, DRAWS_PER_SAMPLE)
    whole, labels = dataset.batch(np.arange(600), draws)  # so many values take torch's path, and a part NumPy's
    parts = list(dataset.batches(np.arange(600), draws, 50))
    assert torch.equal(torch.cat([part for part, _ in parts]), whole) and parts[0][0].stride() == whole.stride()
    assert torch.equal(torch.cat([own for _, own in parts]), labels)
