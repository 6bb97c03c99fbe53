"""A whole training command built from timm's own parts, in the order in which its train.py uses them.

python -m benchmarks.timm_command FOLDER OUT WORKERS [channels_last]
"""

import sys
from pathlib import Path
from typing import Any

import torch
from timm import create_model, utils
from timm.data import create_dataset, create_loader
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2

EPOCHS, SIDE, BATCH = 2, 160, 32


def train(folder: str, out: Path, workers: int, channels_last: bool) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    layout = torch.channels_last if channels_last else torch.contiguous_format
    sets = {split: create_dataset("", folder, split=split) for split in ("train", "val")}
    shared: Any = {"batch_size": BATCH, "num_workers": workers, "persistent_workers": workers > 0, "device": device}
    augmented: Any = {"is_training": True, "scale": (0.35, 1.0), "color_jitter": None}
    training = create_loader(sets["train"], (3, SIDE, SIDE), **augmented, **shared)
    validation = create_loader(sets["val"], (3, SIDE, SIDE), **shared)
    model: Any = create_model("resnet18", num_classes=len(sets["train"].reader.class_to_idx))
    model.to(device, memory_format=layout)
    optimizer = create_optimizer_v2(model, "adamw", 1e-3, 0.01)
    schedule, _ = create_scheduler_v2(optimizer, "cosine", EPOCHS)
    out.mkdir(exist_ok=True)
    saver, loss = utils.CheckpointSaver(model, optimizer, checkpoint_dir=str(out)), LabelSmoothingCrossEntropy()
    for epoch in range(EPOCHS):
        model.train()
        for images, labels in training:
            optimizer.zero_grad()
            loss(model(images.contiguous(memory_format=layout)), labels).backward()
            optimizer.step()
        model.eval()
        top1 = utils.AverageMeter()
        with torch.inference_mode():
            for images, labels in validation:
                (right,) = utils.accuracy(model(images.contiguous(memory_format=layout)), labels)
                top1.update(right.item(), len(labels))
        saver.save_checkpoint(epoch, top1.avg)
        schedule.step(epoch + 1)


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), "channels_last" in sys.argv[4:])
