"""The runner, its peers and the floor. Each returns training images a second, after a warm-up."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms
from torchvision.transforms import functional as TF

import runner
from runner import components
from runner.config import builtin
from runner.machine import reusing_memory
from runner.training import loop
from runner.training.state import TrainState


@dataclass(frozen=True)
class Work:
    model: str
    shape: tuple[int, int, int]
    classes: int
    batch: int
    warm_steps: int
    steps: int  # that are timed
    overrides: tuple[str, ...]
    saves: bool = True  # off where the generated epoch is far shorter than a real one

    def network(self) -> nn.Module:
        if self.model.startswith("resnet"):
            return models.get_model(self.model, num_classes=self.classes)
        if self.model == "own_cnn":
            return own_cnn(self.classes, self.shape[0])
        options = {key: value for key, value in builtin.option("model", self.model).items() if key != "_target_"}
        given = {"input_shape": self.shape} if self.model == "mlp" else {"in_channels": self.shape[0]}
        return getattr(components, self.model)(num_classes=self.classes, **given, **options)


def own_cnn(num_classes: int, in_channels: int) -> nn.Module:
    """As a user would write it. The runner knows it only by its `_target_`."""
    layers: list[nn.Module] = []
    for before, width in itertools.pairwise([in_channels, 32, 64, 128]):
        layers += [nn.Conv2d(before, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 3 * 3, num_classes))


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch:
    """A logger that notes when the runner reaches each step, by a clock that stands still during `pause`."""

    reached: ClassVar[dict[int, float]] = {}
    pause: ClassVar[Callable[[int], object] | None] = None

    def __init__(self) -> None:
        self._paused = 0.0

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        if step not in self.reached:
            self.reached[step] = (start := now()) - self._paused
            if Stopwatch.pause:
                Stopwatch.pause(step)
                self._paused += now() - start

    def close(self, status: str) -> None:
        pass


def the_runner(work: Work, scratch: Path, *more: str) -> float:
    """With offline W&B, the history and the grad norm. Each step also bears its share of an epoch's checkpoint."""
    last, log_steps = work.warm_steps + work.steps, math.gcd(20, work.warm_steps, work.steps)
    run = runner.train(
        *work.overrides,
        "watch=blocks" if log_steps == 20 else "watch=none",  # Users' runs are watched in one step of twenty.
        *more,
        f"model={work.model}",
        "optimizer=adamw",
        "lr_scale=0.1",
        f"data.batch_size={work.batch}",
        f"trainer.max_steps={last + 1}",
        f"trainer.log_every_steps={log_steps}",
        "trainer.eval_every_epochs=1000",
        "trainer.initial_loss_scale=128",
        "data.eval_subset=1",
        f"output_root={scratch}",
        "+logger.stopwatch._target_=benchmarks.contenders.Stopwatch",
        config_dir=Path(__file__).with_name("conf"),
    )
    summary = run.summary
    saving = (
        summary["perf"]["phases"]["saving"] * summary["metrics"]["epoch"] / summary["step"] * work.steps * work.saves
    )
    return work.steps * work.batch / (Stopwatch.reached[last] - Stopwatch.reached[work.warm_steps] + saving)


def cost_of_watching(work: Work, scratch: Path) -> float:
    """Returns the time that watching a step takes, with its copies, over the time of the step."""
    spent = 0.0

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal spent
            start, result = now(), function(*arguments)
            spent += now() - start
            return result

        return call

    with (
        patch.object(loop, "copied", timed(loop.copied)),
        patch.object(TrainState, "watched_step", timed(TrainState.watched_step)),
    ):
        phases = runner.train(
            *work.overrides,
            f"model={work.model}",
            "optimizer=adamw",
            f"data.batch_size={work.batch}",
            f"trainer.max_steps={work.steps}",
            "trainer.log_every_steps=1",
            f"output_root={scratch}",
            "logger=none",
        ).summary["perf"]["phases"]
    return (spent + phases["watching"]) / (phases["compute"] - spent)


def timed_loop(work: Work, batches: Iterable[Any], step: Callable[[Any], None]) -> float:
    for index, batch in enumerate(itertools.islice(batches, work.warm_steps + work.steps), 1):
        step(batch)
        if index == work.warm_steps:
            start = now()
    return work.steps * work.batch / (now() - start)


def classifier_loop(work: Work, batches: Iterable[Any]) -> float:
    return timed_loop(work, batches, classifier_step(work))


def classifier_step(work: Work, tuned: bool = False, amp: str = "fp32") -> Callable[[Any], None]:
    model = work.network().to(device(), memory_format=torch.channels_last if tuned else torch.contiguous_format)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=tuned or None)
    scaler = torch.amp.GradScaler(device().type, init_scale=128, enabled=amp == "fp16")
    half = torch.float16 if amp == "fp16" else torch.bfloat16

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        images, labels = (part.to(device(), non_blocking=True) for part in batch)
        with torch.autocast(device().type, half, enabled=amp != "fp32"):
            loss = F.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def _ready_batches(work: Work) -> Iterator[Any]:
    torch.backends.cudnn.benchmark = True
    images = torch.randn(work.batch, *work.shape, device=device()).contiguous(memory_format=torch.channels_last)
    # Labels that change, or the model would learn the batch and its gradients would sink into slow denormals.
    labels = torch.randint(work.classes, (work.warm_steps + work.steps, work.batch), device=device())
    return ((images, own) for own in labels)


def floor(work: Work, amp: str = "fp32") -> float:
    with reusing_memory():  # as the runner does, or it would beat its own floor
        return timed_loop(work, _ready_batches(work), classifier_step(work, True, amp))


def over_the_floor(work: Work, scratch: Path, turn: int, *more: str) -> float:
    """The runner's speed over the floor's. They take turns of a few steps, so the machine's drift hits both alike."""
    batches, step, times = _ready_batches(work), classifier_step(work, True), []

    def floors_turn(reached: int) -> None:
        timed = reached - work.warm_steps
        if 0 <= timed <= work.steps and timed % turn == 0:
            start = now()
            for batch in itertools.islice(batches, turn if timed else work.warm_steps):
                step(batch)
            times.append(now() - start)

    Stopwatch.pause = floors_turn
    speed = the_runner(work, scratch, *more)
    return speed * sum(times[1:]) / (len(times[1:]) * turn * work.batch)  # a turn comes only at a logged step


class Fashion(torch.utils.data.Dataset[Any]):
    """As torchvision's FashionMNIST serves it: a PIL image through a transform for each sample."""

    def __init__(self) -> None:
        self.split: Any = components.fashion_mnist(None).splits["train"]
        crop_and_flip = [transforms.RandomCrop(28, padding=1), transforms.RandomHorizontalFlip()]
        self.transform = transforms.Compose([*crop_and_flip, transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.split.images[index, 0].numpy())), int(self.split.targets[index])


def loader(dataset: Any, batch: int, workers: int, **options: Any) -> DataLoader[Any]:
    pinned = torch.cuda.is_available()
    return DataLoader(
        dataset,
        batch,
        True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=pinned,
        drop_last=True,
        **options,
    )


def endless(batches: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(batches))


def plain(work: Work, workers: int) -> float:
    return classifier_loop(work, endless(loader(Fashion(), work.batch, workers)))


def lightning(work: Work, workers: int) -> float:
    """At its fastest: no logger, progress bar or checkpoints."""
    import lightning as L

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    marks = {}

    class Module(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = work.network()

        def training_step(self, batch: Any) -> torch.Tensor:
            return F.cross_entropy(self.network(batch[0]), batch[1])

        def on_train_batch_end(self, *arguments: Any) -> None:
            if self.global_step in (work.warm_steps, work.warm_steps + work.steps):
                marks[self.global_step] = now()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 2e-4)

    last = work.warm_steps + work.steps
    trainer = L.Trainer(
        max_steps=last,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), loader(Fashion(), work.batch, workers))
    return work.steps * work.batch / (marks[last] - marks[work.warm_steps])


def timm_loader(folder: Path, work: Work, workers: int) -> Any:
    from timm.data import create_dataset, create_loader

    return create_loader(
        create_dataset("", str(folder), split="train"),
        work.shape,
        work.batch,
        is_training=True,
        scale=(0.35, 1.0),
        color_jitter=None,  # type: ignore[arg-type]
        num_workers=workers,
        persistent_workers=workers > 0,
        device=device(),
    )


def timm_loop(work: Work, folder: Path, workers: int) -> float:
    return classifier_loop(work, endless(timm_loader(folder, work, workers)))


def torchvision_loop(work: Work, root: Path, workers: int) -> float:
    """The same detector, fed full-size PIL images that it resizes itself, as torchvision's references do."""
    unset: Any = dict.fromkeys(
        ["train_annotations", "val_annotations", "test_annotations", "images", "keypoint_sigmas"]
    )
    split: Any = components.coco(str(root), iou_type="bbox", **unset).splits["train"]
    options = {key: value for key, value in builtin.option("model", work.model).items() if key != "_target_"}
    model: Any = components.backbone_detector(num_classes=len(split.classes), num_keypoints=0, **options).to(device())
    del model.transform.resize
    model.transform.min_size, model.transform.max_size = (work.shape[1],), work.shape[1] * 5 // 3
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4)

    class Images(torch.utils.data.Dataset[Any]):
        def __len__(self) -> int:
            return len(split)

        def __getitem__(self, index: int) -> Any:
            image, rows = datasets.folder.pil_loader(split.store.file(index)), split.annotations.objects(index)
            boxes = torch.tensor(split.annotations.boxes[rows], dtype=torch.float32)
            boxes[:, 2:] += boxes[:, :2]
            if torch.rand(()) < 0.5:
                image, boxes[:, [0, 2]] = TF.hflip(image), image.width - boxes[:, [2, 0]]
            return TF.to_tensor(image), {"boxes": boxes, "labels": torch.tensor(split.annotations.labels[rows] + 1)}

    def step(batch: Any) -> None:
        optimizer.zero_grad()
        images = [image.to(device()) for image, _ in batch]
        targets = [{key: value.to(device()) for key, value in target.items()} for _, target in batch]
        torch.stack(list(model(images, targets).values())).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return timed_loop(work, endless(loader(Images(), work.batch, workers, collate_fn=list)), step)
