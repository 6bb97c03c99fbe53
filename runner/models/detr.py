"""Hugging Face's transformer detectors, with the inputs and outputs of torchvision's."""

import inspect
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from runner.errors import UserError
from runner.models.detr_losses import AUTHORS_LOSSES
from runner.models.geometry import in_fp32
from runner.models.heads import carried_head
from runner.models.huggingface import Wrapped, as_published, built, describe_huggingface, in_wrapper, with_repository
from runner.models.repository import Repository, library, open_repository
from runner.models.sides import Sides
from runner.models.weights import Description, State, shapes_of


class Detector(Wrapped):
    """Only the backbone runs in 16 bits. The transformer makes anchors and refines boxes, which bf16 would move."""

    def __init__(self, net: Any, repository: Repository, side: int, loss: str, multiscale: float) -> None:
        super().__init__(net, repository)
        expected = repository.normalisation
        self._square = side if expected.resize == "squash" else None
        self._valid_sides = Sides.of(net.config) or Sides()
        if multiscale and not self._square:
            raise UserError(
                f"{repository.name} keeps each image's shape, so data.scale_range varies its size. Set "
                "model.multiscale=0."
            )
        self.training_sides = self._valid_sides.around(side, multiscale)  # Each training batch draws one of these.
        self._takes_mask = "pixel_mask" in inspect.signature(net.forward).parameters
        self.register_buffer("mean", torch.tensor(expected.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(expected.std).view(-1, 1, 1), persistent=False)
        self.detections_per_img: int | None = None  # None gives one for each query.
        self._autocast = SimpleNamespace(dtype=None)  # The backbone reads here what the caller asked for.
        backbone = getattr(net.base_model, "backbone", net.base_model)
        backbone.forward = partial(_under_autocast, backbone, self._autocast)
        authors = AUTHORS_LOSSES.get(net.config.model_type) if loss == "authors" else None
        net.loss_function = partial(_finite_or_nan, partial(authors, net) if authors else net.loss_function)

    def evaluate_at(self, side: int) -> None:
        """A model that makes its images square would otherwise bring them back to the size that it was built for."""
        if self._square and side != self._square:
            self._valid_sides.require(side)
            self._square = side

    def parameter_depths(self) -> dict[str, int] | None:
        """RF-DETR's authors decay the lr within the ViT alone, and count its last layer as two below the top."""
        if self.net.config.model_type != "rf_detr":
            return None
        vit = self.net.model.backbone.backbone
        blocks = [vit.embeddings, *vit.encoder.layer]
        depths = {parameter: depth for depth, block in enumerate(blocks) for parameter in block.parameters()}
        top = vit.config.out_indices[-1] + 2
        return {name: min(depths.get(parameter, top), top) for name, parameter in self.named_parameters()}

    def forward(self, images: list[torch.Tensor], targets: list[dict[str, Any]] | None = None) -> Any:
        kind = images[0].device.type
        self._autocast.dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        with torch.autocast(kind, enabled=False):
            if targets is None:
                output = self.net(**self._batch(images))
                return [self._found(*parts) for parts in zip(output.logits, output.pred_boxes, images, strict=True)]
            labels = [
                {
                    "class_labels": own["labels"] - 1,
                    "boxes": box_convert(own["boxes"] / _sides(image), "xyxy", "cxcywh"),
                }
                for image, own in zip(images, targets, strict=True)
            ]
            return {"total": self.net(**self._batch(images), labels=labels).loss}

    def _batch(self, images: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the model's arguments. Its boxes are fractions of an image without the padding."""
        if self._square:
            sides = self.training_sides if self.training else [self._square]
            side = sides[int(torch.randint(len(sides), ()))] if len(sides) > 1 else sides[0]
            images = [F.interpolate(one[None], side, mode="bilinear", antialias=True)[0] for one in images]
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        if self._takes_mask:
            pixels = _padded([(image - self.mean) / self.std for image in images], height, width)  # type: ignore[operator]
            mask = _padded([torch.ones_like(image[0], dtype=torch.long) for image in images], height, width)
            return {"pixel_values": self.coloured(pixels), "pixel_mask": mask}
        # With no mask, padding would count as image. Stretching keeps the fractions true.
        stretched = [F.interpolate(one[None], (height, width), mode="bilinear")[0] for one in images]
        return {"pixel_values": self.coloured((torch.stack(stretched) - self.mean) / self.std)}  # type: ignore[operator]

    def _found(self, logits: torch.Tensor, boxes: torch.Tensor, image: torch.Tensor) -> dict[str, torch.Tensor]:
        classes = self.net.config.num_labels
        if logits.shape[1] > classes:  # The last stands for no object.
            scores, labels = logits.softmax(1)[:, :-1].max(1)
            if self.detections_per_img:
                scores, kept = scores.topk(min(self.detections_per_img, len(scores)))
                boxes, labels = boxes[kept], labels[kept]
        else:
            scores, places = (
                logits.sigmoid().flatten().topk(min(self.detections_per_img or len(logits), logits.numel()))
            )
            boxes, labels = boxes[places // classes], places % classes
        return {"boxes": box_convert(boxes, "cxcywh", "xyxy") * _sides(image), "scores": scores, "labels": labels + 1}


def _padded(parts: list[torch.Tensor], height: int, width: int) -> torch.Tensor:
    if len(parts) > 1:
        parts = [F.pad(one, (0, width - one.shape[-1], 0, height - one.shape[-2])) for one in parts]
    return torch.stack(parts).contiguous()


def _sides(image: torch.Tensor) -> torch.Tensor:
    if torch.jit.is_tracing():  # The sides are then tensors, which new_tensor would fix for good.
        return torch.stack([image.shape[2], image.shape[1]] * 2).float()  # type: ignore[list-item]
    return image.new_tensor([image.shape[2], image.shape[1]] * 2)


def _under_autocast(backbone: nn.Module, asked: Any, pixels: torch.Tensor, *more: Any, **options: Any) -> Any:
    with torch.autocast(pixels.device.type, asked.dtype, enabled=asked.dtype is not None):
        output = type(backbone).forward(backbone, pixels, *more, **options)
    return in_fp32(output)


def _finite_or_nan(
    loss: Any, logits: torch.Tensor, labels: Any, device: Any, boxes: torch.Tensor, *more: Any, **options: Any
) -> Any:
    """The matcher raises on a NaN, where the loop should report a divergence."""
    if logits.isfinite().all() and boxes.isfinite().all():
        return loss(logits, labels, device, boxes, *more, **options)
    return logits.sum() + boxes.sum(), {}, None


def describe_detector(
    name: str,
    revision: str | None,
    pretrained: bool | str,
    options: dict[str, Any],
    without_processor: str,
    definition: dict[str, Any] | None,
) -> Description:
    description = describe_huggingface(name, revision, pretrained, without_processor, definition)
    repository = open_repository(name, revision, description.definition)
    if type(repository.configured({}, len(repository.labels))) not in library().MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise UserError(f"{name} is no detector. For a classifier or a backbone, use model=huggingface.")
    sides = Sides.of(repository.configured(options, len(repository.labels)))
    if sides and not definition:  # Such a model is trained on squares, even if its processor does not say so.
        repository = replace(repository, input=repository.input | {"resize": "squash"})
    return Description(repository.normalisation, description.settings, asdict(repository), sides)


def huggingface_detector(
    name: str,
    revision: str | None,
    pretrained: bool | str,
    options: dict[str, Any],
    classes: list[str],
    image_size: int,
    definition: dict[str, Any] | None = None,
    without_processor: str = "imagenet",
    loss: str = "authors",
    multiscale: float = 0.0,
) -> nn.Module:
    repository, transformers = open_repository(name, revision, definition, without_processor), library()
    if repository.config.get("anchor_image_size"):  # Anchors that are made in advance would fit only that size.
        options = {"anchor_image_size": None} | options

    def build(count: int) -> Detector:
        net = built(transformers.AutoModelForObjectDetection, repository.configured(options, count), name)
        return Detector(net, repository, image_size, loss, multiscale)

    model = build(len(classes))

    def convert(state: State | None = None) -> State:
        if state:
            return in_wrapper(model, repository, model.net.config, state)
        # Even if the weights know no class, the head starts from theirs, whose mean has learned to find objects.
        published = as_published(model, repository, options)
        rows = {name.casefold(): row for row, name in enumerate(repository.labels)}
        sources = [[rows[name.casefold()]] if name.casefold() in rows else [] for name in classes]
        with torch.random.fork_rng([]), torch.device("meta"):
            larger = shapes_of(build(len(classes) + 1))
        head = carried_head(model, larger, published, len(repository.labels), sources, cautious=False)
        return published | (head or {})

    return with_repository(model, repository, pretrained, convert, lambda: build(len(classes) + 1), options)
