"""A Hugging Face repository or folder: its definition of a model, and its weights. None of its code is ever run."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from runner import extras
from runner.errors import RunError, UserError, disk_failure, explained, nearest
from runner.models.hub import asking_the_hub
from runner.models.weights import Normalisation, State

# Through these a config could name code, other repositories or kernels to fetch.
_UNSAFE = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "quantization_config",
    "use_pretrained_backbone",
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_PER_RUN = ("id2label", "label2id", "dtype", "torch_dtype", "problem_type")


@dataclass(frozen=True)
class Repository:
    """Holds all but the weights as plain data. A checkpoint carries it, so that a trained run needs no network."""

    name: str
    revision: str | None  # A folder has none.
    config: dict[str, Any]
    labels: list[str]
    input: dict[str, Any]  # These are the fields of a Normalisation.
    reverses_colours: bool

    @property
    def normalisation(self) -> Normalisation:
        return Normalisation(**self.input)

    def configured(self, options: dict[str, Any], num_labels: int) -> Any:
        transformers = library()
        if unknown := [key for key in options if key not in self.config]:
            raise UserError(f"The config of {self.name} has no {unknown[0]}.{nearest(unknown[0], self.config)}")
        try:
            return transformers.AutoConfig.for_model(**_harmless(self.config | options), num_labels=num_labels)
        except UserError:
            raise
        except Exception as error:  # Its validation has error types of its own.
            raise UserError(f"transformers refuses the config of {self.name}: {_first_lines(error)}") from error

    def weights(self, kind: Any, config: Any, state: State | None = None) -> State:
        """Returns the published weights, or `state`, under today's names. An entry that they lack is left out."""
        source = {"state_dict": state} if state else {"revision": self.revision, "trust_remote_code": False}
        with _quietly(), _asking(self.name, needed=state is None), torch.random.fork_rng([]):
            model, report = kind.from_pretrained(
                None if state else self.name,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **source,
            )
        lacking = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        return {name: value for name, value in model.state_dict().items() if name not in lacking}


def library() -> Any:
    return extras.require("transformers", "huggingface", "A Hugging Face model")


def open_repository(
    name: str, revision: str | None, saved: dict[str, Any] | None, without_processor: str = "imagenet"
) -> Repository:
    if saved:
        return Repository(**saved)
    transformers = library()
    try:
        with _quietly(), _asking(name):
            folder, commit = _config_folder(name, revision)
            kind = json.loads((folder / "config.json").read_bytes()).get("model_type")
            if kind not in transformers.CONFIG_MAPPING:
                raise UserError(
                    f"{name} is of the type {kind!r}, which transformers {transformers.__version__} does not have. A "
                    "repository's own code is never run. For a timm repository, use model=timm model.name=hf-hub:ID."
                )
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            expected, reverses = _expected_input(_processor_in(folder, config, name, without_processor), name)
    except Exception as error:  # Each client has its own error types.
        if isinstance(explained(error), UserError | RunError):
            raise
        raise UserError(
            f"Could not open the Hugging Face model {name} ({_first_lines(error)}). Check the name; without a "
            "connection, give a folder as model.name."
        ) from error
    labels = [str(config.id2label[index]) for index in sorted(config.id2label)]
    plain = _harmless(json.loads(config.to_json_string(use_diff=False)))
    return Repository(name, commit, plain, labels, asdict(expected), reverses)


def _config_folder(name: str, revision: str | None) -> tuple[Path, str | None]:
    if os.path.isdir(name):
        return Path(name), None
    from transformers.utils import cached_file

    folder = Path(cached_file(name, "config.json", revision=revision) or "").parent
    for file in _PROCESSOR_FILES:
        try:
            cached_file(name, file, revision=folder.name)
            break
        except OSError as error:  # A repository need not have one, but a cache must take the one that it has.
            if disk_failure(error):
                raise
    return folder, folder.name


def _processor_in(folder: Path, config: Any, name: str, without_processor: str) -> Any:
    """Returns the model's image processor, or None if its images are to be normalised as ImageNet's are."""
    transformers = library()
    if any((folder / file).exists() for file in _PROCESSOR_FILES):
        return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    if without_processor == "imagenet":
        return None
    # Weights of one type are published with different normalisations, so the type's own is only a guess.
    if without_processor == "model_type" and type(config) in transformers.IMAGE_PROCESSOR_MAPPING:
        return next(filter(None, transformers.IMAGE_PROCESSOR_MAPPING[type(config)].values()))()
    usual = "model_type for transformers' default for its type, or " if without_processor == "refuse" else ""
    raise UserError(
        f"{name} has no {_PROCESSOR_FILES[0]}, or that file could not be downloaded, so it is unknown how its images "
        f"must be normalised. Save its image processor beside its weights, or set model.without_processor to {usual}"
        "imagenet for ImageNet's mean and std."
    )


def _expected_input(processor: Any, name: str) -> tuple[Normalisation, bool]:
    """Processors scale, shift and reorder in many ways, so the result is read off two plain pictures."""
    if processor is None:
        return Normalisation(), False
    pictures = [Image.new("RGB", (32, 32), colour) for colour in ("black", "white", "red")]
    pixels = processor(pictures, return_tensors="pt")["pixel_values"]
    if pixels.ndim != 4:
        raise UserError(f"The processor of {name} does not give images of shape (channels, height, width).")
    side = pixels.shape[-1]
    black, white, red = pixels[:, :, pixels.shape[-2] // 2, side // 2].double()
    reverses = bool(len(red) == 3 and red[2] > black[2])
    mean, std = (
        (values.flip(0) if reverses else values).round(decimals=6)
        for values in (black / (black - white), 1 / (white - black))
    )
    settings = processor.to_dict()
    size = settings.get("size") or {}
    crop = settings.get("crop_pct") if side < 384 else None  # ConvNeXt squashes from there on.
    if settings.get("do_center_crop") and (resized := size.get("shortest_edge") or size.get("height")):
        crop = crop or side / resized
    squashes = not crop and ("height" in size or "crop_pct" in settings)
    interpolation = "bilinear" if settings.get("resample", 2) == 2 else "bicubic"
    return Normalisation(
        tuple(mean.tolist()),
        tuple(std.tolist()),
        interpolation,
        side,
        min(1.0, crop or 1),
        "squash" if squashes else "crop",
    ), reverses


def _harmless(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in (*_UNSAFE, *_PER_RUN) and key[:1] != "_"}
    for key, value in kept.items():
        if isinstance(value, dict):
            kept[key] = _harmless(value)
        elif key in ("backbone", "architecture") and set(str(value)) & set(":/"):
            raise UserError(f"The model's config names {key}={value}, another repository. Give its config in full.")
        elif ("pretrained" in key and value is True) or "checkpoint_path" in key:
            kept[key] = None
    return kept


def _asking(name: str, needed: bool = True) -> AbstractContextManager[None]:
    return asking_the_hub() if needed and not os.path.isdir(name) else nullcontext()


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides transformers' report of a new head, which is expected here. A download keeps its progress bar."""
    logging = library().logging
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda make, arguments, options: make(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(before)
        logging.set_tqdm_hook(hook)


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
