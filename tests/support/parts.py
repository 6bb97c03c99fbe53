"""Components of a user's own, for `_target_`."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import runner
from support import wait_for
from support.data import write_files

# What seed 0 stands for.
WEIGHT_SEED = 3818541864
_ORDERS = [
    "14 7 25 28 24 1 42 46 13 39 30 23 19 20 16 31 3 22 8 0 37 11 4 27 45 5 12 47 43 2 44 34 17 21 40 6 9 36 26 15 32 "
    "41 29 18 10 33 38 35",
    "20 22 36 28 29 2 40 11 1 44 27 33 25 10 13 16 19 35 8 7 15 43 21 45 14 47 32 42 9 12 37 31 24 4 5 6 3 17 26 41 23 "
    "39 34 0 46 18 30 38",
]
ORDERS = [list(map(int, order.split())) for order in _ORDERS]


class Points(torch.utils.data.Dataset):
    classes = ("a", "b", "c")

    def __init__(self, size, noisy=False, poisoned=None, fatal=None):
        generator = torch.Generator().manual_seed(size)
        self.targets = torch.arange(size) % 3
        self.images = torch.randn(size, 1, 4, 4, generator=generator) + self.targets.view(-1, 1, 1, 1)
        self.noisy, self.fatal = noisy, fatal
        if poisoned is not None:
            self.images[poisoned] = torch.nan

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        if index == self.fatal and Path("die").exists() and Path("outputs/run/checkpoints/last.pt").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        noise = torch.rand(()).item() + np.random.rand() + random.random() if self.noisy else 0
        return self.images[index] + noise, int(self.targets[index])


def noting_workers(root):
    """A reader whose files note the process that opens each."""
    from runner import components

    source = components.image_folder(root)
    for split in source.splits.values():
        split.store.root = NotedPath(split.store.root)
    return source


class NotedPath(type(Path())):
    def open(self, *arguments):
        if worker := torch.utils.data.get_worker_info():
            with open("opened", "a") as file:
                print(os.getpid(), self, file=file)
            # Or a quick worker fills the shared cache, and a slow one never opens a file.
            wait_for(lambda: len(set(Path("opened").read_text().split()[::2])) >= worker.num_workers)
        return super().open(*arguments)


class Net(nn.Module):
    """Files in the working directory make it fail or dawdle, so that its config stays the same."""

    def __init__(self, num_classes, in_channels, gain=1.0, fail=False):
        super().__init__()
        self.conv = nn.Conv2d(in_channels, 4, 3)
        self.head = nn.Linear(4, num_classes)
        self.gain, self.dawdled = gain, 0
        if fail:
            raise RuntimeError(f"broken on purpose with gain {gain}")

    def forward(self, images):
        if Path("slow").exists():
            self.dawdled += 1
            time.sleep(0.05 if self.dawdled < 60 else 1)  # so that the run does not end before a late signal
        if Path(f"fail-rank-{os.environ.get('RANK')}").exists():
            raise RuntimeError("broken on purpose")
        if Path(f"stall-rank-{os.environ.get('RANK')}").exists() and not self.training:
            time.sleep(7)
        if Path("interrupt-evaluation").exists() and not self.training:
            Path("interrupt-evaluation").unlink()
            signal.raise_signal(signal.SIGTERM)
        if Path("exhaust").exists():
            torch.empty(2**60, dtype=torch.uint8)
        features = self.conv(images * self.gain)
        return self.head(features.view(len(images), 4, -1).mean(2).tanh())


def own(train=48, val=101, **train_options):
    """Writes the group files, and returns the arguments that use them."""
    options = "".join(f", {key}: {value}" for key, value in train_options.items())
    write_files(
        {
            "own/model/net.yaml": "_target_: support.parts.Net\n",
            "own/data/points.yaml": "defaults: [custom, _self_]\nbatch_size: 12\n"
            f"train: {{_target_: support.parts.Points, size: {train}{options}}}\n"
            f"val: {{_target_: support.parts.Points, size: {val}}}\n",
        }
    )
    return ("--config-dir", "own", "model=net", "data=points", "logger=none", "trainer.device=cpu", "trainer.epochs=2")


SEEN = []


class Spy(nn.Module):
    """Notes what training feeds it, and what it draws itself."""

    def __init__(self, num_classes):
        super().__init__()
        self.scores = nn.Parameter(torch.zeros(num_classes))

    def forward(self, images, targets=None):
        if self.training:
            SEEN.append({"images": images, "targets": targets, "draw": torch.rand(()).item()})
        if not isinstance(images, list):
            return self.scores.expand(len(images), -1)
        nothing = {"boxes": torch.zeros(0, 4), "scores": torch.zeros(0), "labels": torch.zeros(0, dtype=torch.long)}
        return {"loss": self.scores.sum()} if self.training else [nothing] * len(images)


class Dice(Points):
    """An item is its index and one draw from each global generator."""

    def __getitem__(self, index):
        return torch.tensor([[[index, torch.rand(()).item(), np.random.rand(), random.random()]]]), 0


def odd_net(num_classes, kind):
    class Root(nn.Module):
        def forward(self, features):
            return features + (features * 0).sqrt()  # finite, with a gradient that is not

    middle = {
        "lazy": lambda: nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d()),
        "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(16, 5)),
        "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(16, 5)),
        "batchnorm": lambda: nn.Sequential(nn.Linear(16, 5), nn.BatchNorm1d(5)),
        "normed": lambda: nn.Sequential(nn.Linear(16, 5, bias=False), nn.BatchNorm1d(5)),
        "root": lambda: nn.Sequential(nn.Linear(16, 5), Root()),
    }[kind]()
    return nn.Sequential(
        nn.Flatten(), middle, nn.LazyLinear(num_classes) if kind == "lazy" else nn.Linear(5, num_classes)
    )


def odd(kind):
    return (*own(), "model._target_=support.parts.odd_net", f"+model.kind={kind}")


class Knob(nn.Module):
    """Under plain SGD, `turn` falls by the lr at each step."""

    def __init__(self):
        super().__init__()
        self.turn = nn.Parameter(torch.zeros(()))
        self.register_buffer("luck", torch.randn(()))
        self.register_buffer("steps", torch.zeros(()))


class Dial(runner.Task):
    """Its score is a half, plus `skill`, plus a little luck, less the lr's distance from `best_lr`."""

    monitor = "val/score"

    def __init__(self, skill, best_lr, best_first_lr=None):
        self.skill, self.best_lr, self.best_first_lr = skill, best_lr, best_first_lr

    def losses(self, model, batch):
        model.steps += 1
        return {"turn": model.turn}

    def predict(self, model, batch):
        best = self.best_first_lr if self.best_first_lr and model.steps == 1 else self.best_lr
        distance = abs(np.log10(-model.turn.item() / model.steps.item() / best)) if best else 0
        luck = random.Random(f"{model.luck.item()} {self.skill} {self.best_lr}").gauss(0, 0.006)
        return 0.5 + self.skill + luck - 0.1 * distance

    def score(self, predictions, dataset):
        return {"score": predictions[0]}
