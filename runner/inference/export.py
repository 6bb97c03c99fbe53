"""Exports a trained run to ONNX, and keeps the file only if it gives the model's answers."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner import extras
from runner.data.preprocessing import TILE_OVERLAP, Sizes
from runner.data.splits import Split
from runner.errors import RunError, UserError
from runner.inference.evaluate import calibrated, load_split
from runner.inference.export_check import Check
from runner.inference.export_inputs import Sample, Shape, evenly_spaced, parsed_shape, samples_of
from runner.inference.export_scores import Score, Scorer
from runner.inference.load import Trained
from runner.inference.onnx_editing import folded
from runner.inference.onnx_file import onnx_model
from runner.inference.onnx_fixed import without_antialiasing
from runner.inference.onnx_precision import Smaller, in_fp16, in_int8
from runner.inference.onnx_session import Session
from runner.inference.onnx_steps import preparing
from runner.storage.outputs import require_writable
from runner.tasks.builtin import Exported, preprocessing_metadata, require_builtin

log = logging.getLogger(__name__)

AS_EXPORTED = ("trainer.device=cpu", "trainer.eval_amp=fp32", "data.eval_batch_size=1", "data.workers=0")
_PRECISIONS = ("fp32", "fp16", "int8")
_CHECKED_IMAGES, _CALIBRATION_IMAGES, _SCORED_IMAGES = 32, 64, 500
_DOUBTFUL_AGREEMENT = 0.95
_ONE_POINT = 0.01


@dataclass(frozen=True)
class Request:
    out: Path
    raw: bool
    shape: Shape | None
    precision: str
    overwrite: bool


def requested(out: Path, raw: bool, shape: Any, precision: str, overwrite: bool) -> Request:
    """Refuses what can be refused before the run is opened."""
    for module in ("onnx", "onnxruntime", "onnxscript"):
        extras.ensure(module, "onnx", "Exporting")
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must name an .onnx file, not {out.name}.")
    require_writable(out, "--out")
    if precision not in _PRECISIONS:
        raise UserError(f"--precision is one of {', '.join(_PRECISIONS)}, not {precision!r}.")
    return Request(out, raw, parsed_shape(shape), precision, overwrite)


def export(trained: Trained, request: Request) -> dict[str, Any]:
    """Writes the file, and returns what was measured of it. `trained` must be opened with AS_EXPORTED."""
    raw, shape, precision = request.raw, request.shape, request.precision
    if not (trained.preprocessing.is_known or raw):
        raise UserError(
            "This run has a dataset of your own, so the runner does not know how its images are prepared. --raw "
            "exports the bare network."
        )
    if trained.resized:
        raise UserError("A run is exported at the image size that it was trained for.")
    tile, side = trained.preprocessing.tile, trained.preprocessing.size
    if tile and shape and shape[0] != shape[1]:
        raise UserError(f"This run's file takes one square tile, so give a square --shape, such as {side}x{side}.")
    outputs = trained.outputs("export", request.overwrite)
    outputs.check([request.out])
    split, _ = load_split(trained, "val")
    trained = calibrated(trained)
    task = require_builtin(trained.task, "Exporting")
    exported = task.for_export(trained.model, trained.context(min_score=None), raw)
    exported.module.eval().requires_grad_(False)
    samples = _samples(trained, evenly_spaced(split, _CHECKED_IMAGES), request, _CHECKED_IMAGES)
    calibration = _calibration_inputs(trained, split, request) if precision == "int8" else []

    checked = sum(one.is_real for one in samples)
    log.info(f"Exporting, and checking the file on {checked} validation {'tiles' if tile else 'images'}.")
    model, steps = _in_fp32(trained, exported, samples[0], request)
    content = model.SerializeToString()
    check, file = Check(trained, exported, samples, raw), Session(content)
    torch_time = check.require_equal(file, Session(steps.SerializeToString()) if steps else None)
    agreement, time = check.measure(file)
    if agreement["compared"] and agreement["agreement"] < _DOUBTFUL_AGREEMENT:
        log.info("Many of this model's answers are near ties, which the rounding of a pixel can change.")

    per_image = len(split.training_samples(Sizes(tile=tile)).images) / len(split)
    scorer = Scorer(trained, exported, evenly_spaced(split, math.ceil(_SCORED_IMAGES / per_image)), raw, shape)
    log.info(f"Scoring it on {len(scorer.split):,} of the {len(split):,} validation images.")
    score = scorer.of_file(file)
    fp32 = {"bytes": len(content), "milliseconds": time, "score": score.value}
    torch_score = _score_of_model(scorer, score)
    layers = None
    if precision != "fp32":
        candidates = in_int8(model, calibration) if precision == "int8" else in_fp16(model)
        smaller, score = _first_that_holds(candidates, scorer, score, precision)
        content, layers = smaller.model.SerializeToString(), {"all": smaller.layers, "integer": smaller.integer_layers}
        agreement, time = check.measure(Session(content))
    outputs.write({request.out: content})
    return {
        "file": str(request.out),
        "bytes": len(content),
        "outputs": list(exported.outputs),
        "shape": list(shape) if shape else None,
        "precision": precision,
        "tile": tile,
        **agreement,
        "milliseconds": {"onnxruntime": time, "torch": torch_time},
        "metric": f"val/{exported.metric}",
        "score": score.value,
        "scored_images": score.images,
        "torch_score": torch_score,
        "fp32": fp32,
        "layers": layers,
        "calibration_images": len(calibration),
    }


def _samples(trained: Trained, split: Split, request: Request, tiles: int) -> list[Sample]:
    samples = list(samples_of(trained, split, request.shape, tiles))
    prepared = {tuple(sample.pixels.shape[2:]) for sample in samples}
    if request.raw and request.shape and (other := prepared - {request.shape}):
        raise UserError(
            f"With --raw, --shape is that of the prepared pixels, and this model was trained to get such an image as "
            f"{'x'.join(map(str, min(other)))}. Give that shape, or leave out --raw so that the file resizes."
        )
    return samples


def _calibration_inputs(trained: Trained, validation: Split, request: Request) -> list[torch.Tensor]:
    split = evenly_spaced(load_split(trained, "train")[0], _CALIBRATION_IMAGES)
    keys, scored = split.content_keys(), validation.content_keys()
    if keys is not None and scored is not None:  # Other data that has no splits is validated on whole.
        split = split.take(np.flatnonzero(~np.isin(keys, scored)))
    if not len(split):
        raise UserError(
            "int8 is calibrated on training images and scored on others, but this data has only one set. Give "
            "data.root a folder with a training and a validation split."
        )
    samples = _samples(trained, split, request, _CALIBRATION_IMAGES)
    return [sample.given(request.raw) for sample in samples if sample.is_real]


def _in_fp32(trained: Trained, exported: Exported, example: Sample, request: Request) -> tuple[Any, Any]:
    """Returns the whole ONNX model, and the part of it that prepares an image, unless it is raw."""
    prep, shape = trained.preprocessing, request.shape
    metadata: dict[str, Any] = {
        "classes": trained.classes,
        "preprocessing": preprocessing_metadata(prep),
        **exported.metadata,
    }
    if trained.levels:
        metadata["preprocessing"] |= dict(zip(("pixel_min", "pixel_max"), trained.levels, strict=True))
        black, white = trained.levels
        log.info(f"The file takes 8-bit pixels, so scale deep images first: {black:,g} to 0, and {white:,g} to 255.")
    if prep.tile:
        metadata["preprocessing"] |= {"tile": prep.tile, "tile_overlap": TILE_OVERLAP}
        log.info(
            f"The file takes one tile of {prep.tile} px, and not a whole image. docs/tiles.md has the code that cuts "
            "the tiles and merges their objects."
        )
    steps = None if request.raw else preparing(prep, shape)
    model = onnx_model(exported, example.pixels, example.image, prep.keeps_shape, bool(shape), steps, metadata)
    if shape:
        model = without_antialiasing(model, example.given(request.raw))
        steps = without_antialiasing(steps, example.image) if steps else None
    elif request.precision != "fp32":
        model = folded(model)
    return model, steps


def _score_of_model(scorer: Scorer, file: Score) -> float | None:
    """Returns PyTorch's score on the images as they are, and warns if the file's shape does not suit them."""
    own = scorer.of_model()
    if scorer.shape and file.is_far_below(own):
        log.warning(
            f"Fitting the validation images to this shape lowers {scorer.exported.metric} from {own.value:.4f} to "
            f"{file.value:.4f}. Unless the device's images differ from them, choose a --shape that is nearer theirs."
        )
    return own.value


def _first_that_holds(
    candidates: Iterable[Smaller], scorer: Scorer, fp32: Score, precision: str
) -> tuple[Smaller, Score]:
    """Returns the first candidate that loses at most a point, or else the last. Refuses that if it loses much."""
    metric = scorer.exported.metric
    if fp32.value is None:
        raise UserError(f"Validation gives no {metric}, so the cost of {precision} is unknown. Leave out --precision.")
    for candidate in candidates:
        score = scorer.of_file(Session(candidate.model.SerializeToString()))
        if round(score.loss_from(fp32), 9) <= _ONE_POINT and not score.is_far_below(fp32):
            return candidate, score
        fall = f"lowers {metric} from {fp32.value:.4f} to {score.value or 0:.4f}"
        if candidate.integer_layers:
            log.info(f"Integer arithmetic {fall}, so only the weights will be int8.")
    if score.is_far_below(fp32):
        advice = "Try --precision fp16." if precision == "int8" else "Leave out --precision."
        raise RunError(f"No file was written: {precision} {fall} on {score.images:,} validation images. {advice}")
    log.warning(f"{precision} {fall}, on {score.images:,} validation images.")
    return candidate, score
