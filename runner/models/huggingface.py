"""Any Hugging Face image classifier, or a bare backbone with a linear head."""

import inspect
import re
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.errors import UserError
from runner.models.repository import Repository, library, open_repository
from runner.models.weights import Description, State, Weights, file_weights, head_entries, shapes_of, with_weights

_NO_DECAY = re.compile(r"_tokens?$|position_embed|pos_embed|class_embedding|relative_position_bias|lambda|layer_scale")


class Wrapped(nn.Module):
    """Holds transformers' own module as `net`."""

    def __init__(self, net: Any, repository: Repository) -> None:
        super().__init__()
        self.net = net
        self._reverses = repository.reverses_colours

    def no_weight_decay(self) -> set[str]:
        """Returns the learned tokens, positions and layer scales, as timm's models do."""
        return {name for name, _ in self.named_parameters() if _NO_DECAY.search(name)}

    def coloured(self, images: torch.Tensor) -> torch.Tensor:
        config = getattr(self.net.config, "vision_config", self.net.config)
        channels = getattr(config, "num_channels", 3)
        images = images.mean(1, keepdim=True) if channels == 1 else images.expand(-1, channels, -1, -1)
        return images.flip(1) if self._reverses else images


class Classifier(Wrapped):
    def __init__(self, net: Any, repository: Repository, new_head: int | None) -> None:
        """With `new_head`, a number of classes, `net` is a bare backbone."""
        super().__init__(net, repository)
        takes = inspect.signature(net.forward).parameters
        fixed = getattr(getattr(net.config, "vision_config", net.config), "image_size", None)
        # The others take any size, or pass the option on to a part that names it.
        signatures = [inspect.signature(part.forward) for part in (net, *net.children())]
        self._fixed_size = fixed if any("interpolate_pos_encoding" in one.parameters for one in signatures) else None
        if "pixel_values" not in takes or "input_ids" in takes:
            raise UserError(f"{repository.name} is a {type(net).__name__}, which does not take images alone.")
        self.head = None
        if new_head:
            width = getattr(net.config, "hidden_size", None) or net.config.hidden_sizes[-1]
            self.head = nn.Linear(width, new_head)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        resized = self._fixed_size not in (None, images.shape[-1])
        output = self.net(pixel_values=self.coloured(images), **({"interpolate_pos_encoding": True} if resized else {}))
        if self.head is None:
            return output.logits
        pooled = output.get("pooler_output")
        if pooled is None:
            hidden = output.last_hidden_state
            pooled = hidden.mean(1) if hidden.ndim == 3 else hidden.mean((2, 3))
        return self.head(pooled.flatten(1))


class ImageEmbedding(Wrapped):
    """A linear head on the image embedding of a model that embeds images and text in one space, as CLIP does."""

    def __init__(self, net: Any, repository: Repository, classes: int) -> None:
        super().__init__(net, repository)
        for name, _ in [*net.named_children(), *net.named_parameters(recurse=False)]:
            if name.startswith(("text_", "logit_")):
                delattr(net, name)
        self._side = net.config.vision_config.image_size
        self.head = nn.Linear(getattr(net.config, "projection_dim", net.config.vision_config.hidden_size), classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        resized = {} if images.shape[-1] == self._side else {"interpolate_pos_encoding": True}
        return self.head(self.net.get_image_features(pixel_values=self.coloured(images), **resized).pooler_output)


def huggingface_classifier(
    name: str,
    revision: str | None,
    pretrained: bool | str,
    options: dict[str, Any],
    num_classes: int,
    definition: dict[str, Any] | None = None,
    without_processor: str = "imagenet",
    pooling: str | None = "published",
) -> nn.Module:
    repository, transformers = open_repository(name, revision, definition, without_processor), library()
    if "mask_ratio" in repository.config:  # A masked autoencoder would hide most of each image.
        options = {"mask_ratio": 0.0} | options

    def build(classes: int) -> Wrapped:
        config = repository.configured(options, classes)
        if type(config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise UserError(f"{name} is a detector. Use model=huggingface_detector.")
        # transformers' classifiers on such a model average its patches, unless their own head was trained so.
        is_classifier = any(kind.endswith("ForImageClassification") for kind in config.architectures or ())
        embeds_text = type(config) in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING
        has_head = type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        if has_head and embeds_text and not is_classifier and pooling != "patches":
            return ImageEmbedding(built(transformers.AutoModel, config, name), repository, classes)
        kind = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
        return Classifier(built(kind, config, name), repository, None if has_head else classes)

    model = build(num_classes)

    def convert(state: State | None = None) -> State:
        loaded = in_wrapper(model, repository, model.net.config, state)
        # What lies outside the backbone is a head, or a part of one that a bare backbone lacks.
        inner = f"net.{model.net.base_model_prefix}." if model.net.base_model is not model.net else "net."
        new = {
            key: value for key, value in model.state_dict().items() if not key.startswith(inner) or ".pooler." in key
        }
        return new | loaded

    return with_repository(model, repository, pretrained, convert, lambda: build(num_classes + 1), options)


def describe_huggingface(
    name: str, revision: str | None, pretrained: bool | str, without_processor: str, definition: dict[str, Any] | None
) -> Description:
    # Random weights expect no particular input.
    is_free = not pretrained and without_processor == "refuse"
    repository = open_repository(name, revision, definition, "imagenet" if is_free else without_processor)
    return Description(repository.normalisation, {"revision": revision or repository.revision}, asdict(repository))


def built(kind: Any, config: Any, name: str) -> Any:
    try:
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except (TypeError, ValueError, ImportError) as error:
        raise UserError(f"transformers cannot build {name}: {str(error).splitlines()[0]}") from error


def in_wrapper(model: Wrapped, repository: Repository, config: Any, state: State | None) -> State:
    """Returns the published weights, or a state with another version's names, as `model` names them."""
    inner = state and {name.removeprefix("net."): value for name, value in state.items()}
    return {f"net.{name}": value for name, value in repository.weights(type(model.net), config, inner).items()}


def as_published(model: Wrapped, repository: Repository, options: dict[str, Any]) -> State:
    """Returns the published weights with their own head, whatever the model's classes are."""
    return in_wrapper(model, repository, repository.configured(options, len(repository.labels)), None)


def with_repository(
    model: Wrapped,
    repository: Repository,
    pretrained: bool | str,
    convert: Callable[..., State],
    with_another_class: Callable[[], nn.Module],
    options: dict[str, Any],
) -> nn.Module:
    def head() -> set[str]:
        with torch.device("meta"):
            return head_entries(model, shapes_of(with_another_class()))

    weights = file_weights(pretrained, normalised=False)
    if pretrained and weights is None:
        if pretrained is not True:
            raise UserError(f"model.pretrained is true, false or a file here. For {pretrained}, set model.name.")
        # A bare backbone has labels too, but no head for them.
        kinds = repository.config.get("architectures") or ()
        has_head = any(kind.endswith(("ForImageClassification", "ForObjectDetection")) for kind in kinds)
        labels, with_head = repository.labels if has_head else (), partial(as_published, model, repository, options)
        weights = Weights(repository.name, convert, None, classes=labels, with_head=with_head)
    return with_weights(model, weights, convert=convert, normalisation=repository.normalisation, head=head)
