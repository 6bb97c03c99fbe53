"""Subclasses and readers of a user's own, built on the public names."""

import json
from pathlib import Path
from types import SimpleNamespace

from runner import components
from support.parts import Net


class MyClassification(components.Classification):
    pass


class MyDetection(components.Detection):
    pass


class Boxes(components.Detection):
    def __init__(self, iou_type, evaluator, pictures):
        super().__init__(iou_type or "bbox", evaluator, pictures)


class Smoothed(components.Classification):
    """With a default and a prediction of its own."""

    def __init__(self, num_classes, label_smoothing=0.25):
        super().__init__(num_classes, label_smoothing, 0, 0, None)

    def predict(self, model, batch):
        return (model(batch[0]).argmax(1) == batch[1]).tolist()

    def score(self, predictions, dataset):
        return {"top1": sum(map(sum, predictions)) / len(dataset)}


def read_pairs(root, as_bytes=False):
    return {
        split: [
            (file.read_bytes() if as_bytes else file.relative_to(root), file.parent.name)
            for file in sorted(Path(root, split).glob("*/*"))
        ]
        for split in ("train", "val")
    }


def read_document(root):
    return {split: json.loads(Path(root, f"{split}.json").read_text()) for split in ("train", "val")}


def read_this(content):
    return content


class Weighted(components.Classification):
    """As one was written before the runner had class weights."""

    def __init__(
        self, num_classes, label_smoothing, mixup_alpha, cutmix_alpha, mixup_off_epoch, class_weights=(1, 1, 1)
    ):
        super().__init__(num_classes, label_smoothing, mixup_alpha, cutmix_alpha, mixup_off_epoch)
        assert len(class_weights) == num_classes


class Boxed(Net):
    def forward(self, images):
        return SimpleNamespace(logits=super().forward(images))
