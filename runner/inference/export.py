"""Exports a trained run to ONNX, and keeps the file only if it gives the model's answers."""

import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner import extras
from runner.data.splits import Split
from runner.errors import RunError, UserError
from runner.inference.evaluate import calibrated, load_split
from runner.inference.inputs import store_of
from runner.inference.load import Trained
from runner.inference.onnx_file import onnx_file
from runner.inference.onnx_steps import preparing
from runner.storage.outputs import require_writable
from runner.tasks.builtin import Exported, preprocessing_metadata, require_builtin
from runner.tasks.kinds import unlabelled_split

log = logging.getLogger(__name__)

AS_EXPORTED = ("trainer.device=cpu", "trainer.eval_amp=fp32", "data.eval_batch_size=1", "data.workers=0")
_IMAGES = 32
_PIXEL_LEVELS = 0.5  # Two libraries' rounding can explain a mean gap of this many of the 255 levels.
_DOUBTFUL_AGREEMENT = 0.95


def require_exportable(out: Path) -> None:
    for module in ("onnx", "onnxruntime", "onnxscript"):
        extras.ensure(module, "onnx", "Exporting")
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must name an .onnx file, not {out.name}.")
    require_writable(out, "--out")


def export(trained: Trained, out: Path, raw: bool, overwrite: bool = False) -> dict[str, Any]:
    """Writes the file, and returns what its check measured. `trained` must be opened with AS_EXPORTED."""
    prep = trained.preprocessing
    if not (prep.is_known or raw):
        raise UserError(
            "This run has a dataset of your own, so the runner does not know how its images are prepared. --raw "
            "exports the bare network."
        )
    if trained.resized:
        raise UserError("A run is exported at the image size that it was trained for.")
    outputs = trained.outputs("export", overwrite)
    outputs.check([out])
    split, _ = load_split(trained, "val")
    trained = calibrated(trained)
    task = require_builtin(trained.task, "Exporting")
    exported = task.for_export(trained.model, trained.context(min_score=None), raw)
    exported.module.eval().requires_grad_(False)
    samples = list(_samples_of(trained, split))
    log.info(f"Exporting, and checking the file on {sum(one.is_real for one in samples)} validation images.")
    steps = None if raw else preparing(prep)
    metadata: dict[str, Any] = {
        "classes": trained.classes,
        "preprocessing": preprocessing_metadata(prep),
        **exported.metadata,
    }
    if trained.levels:
        metadata["preprocessing"] |= dict(zip(("pixel_min", "pixel_max"), trained.levels, strict=True))
        black, white = trained.levels
        log.info(f"The file takes 8-bit pixels, so scale deep images first: {black:,g} to 0, and {white:,g} to 255.")
    content = onnx_file(exported, samples[0].pixels, samples[0].image, prep.keeps_shape, steps, metadata)
    measured = _check(trained, exported, samples, content, steps)
    outputs.write({out: content})
    return {"file": str(out), "bytes": len(content), "outputs": list(exported.outputs)} | measured


@dataclass(frozen=True)
class _Sample:
    image: torch.Tensor  # height x width x 3
    batch: Any  # the image as the runner prepares it
    is_real: bool = True

    @property
    def pixels(self) -> torch.Tensor:
        return self.batch[0][0][None].contiguous()


def _samples_of(trained: Trained, split: Split) -> Iterator[_Sample]:
    """Yields evenly spaced images of the split, and a few that are made from them."""
    prep, chosen = trained.preprocessing, np.unique(np.linspace(0, len(split) - 1, _IMAGES).astype(int))
    if not prep.is_known:
        with trained.running(split.take(chosen), prep) as batches:
            for batch in batches.shard():
                if not isinstance(batch, list | tuple) or not isinstance(batch[0], torch.Tensor):
                    raise UserError("This model cannot be exported: its input is not one tensor.")
                yield _Sample(batch[0], batch)
        return
    images: list[Any] = [split.picture(index, 1000) for index in chosen.tolist()]
    # A set may have one size throughout, and objects everywhere. The file must not depend on either.
    first = images[0]
    images += [first[:, : 1 + first.shape[1] * 2 // 3], first[:, :, : 1 + first.shape[2] // 2], first * 0]
    with trained.running(unlabelled_split(store_of(images), prep, trained.classes), prep) as batches:
        for index, (image, batch) in enumerate(zip(images, batches.shard(), strict=True)):
            yield _Sample(image.permute(1, 2, 0).contiguous(), batch, is_real=index < len(chosen))


def _check(trained: Trained, exported: Exported, samples: list[_Sample], file: bytes, steps: Any) -> dict[str, Any]:
    """Returns the file's agreement with `predict` and its speed, or raises RunError if it is wrong.

    `steps` is the part of the file that prepares an image, if it has one. The steps and the network must each equal
    ours. Together they may differ, where rounding tips a near tie.
    """
    task, context = trained.task, trained.context(min_score=None)
    whole, preparing = _Session(file), _Session(steps.SerializeToString()) if steps else None
    tolerance = _PIXEL_LEVELS / (255 * min(trained.preprocessing.before_model().std))
    counts, differing = np.zeros(2, dtype=int), 0
    seconds: dict[str, list[float]] = {"onnxruntime": [], "torch": []}
    for sample in samples:
        pixels = torch.from_numpy(preparing.run(sample.image)["pixels"]) if preparing else sample.pixels
        if pixels.shape != sample.pixels.shape or (pixels - sample.pixels).abs().mean() > tolerance:
            raise RunError("No file was written: its resizing does not give the pixels that the model gets here.")
        with _timed(seconds["onnxruntime"]):
            outputs = whole.run(sample.image if preparing else pixels)
        with torch.no_grad():
            with _timed(seconds["torch"]):
                expected = exported.module(pixels, sample.image) if exported.takes_image else exported.module(pixels)
            (record,) = task.prediction_records(task.predict(trained.model, exported.comparable(sample.batch)), context)
        if not all(map(_is_close, outputs.values(), expected if isinstance(expected, tuple) else [expected])):
            differing += 1
        if sample.is_real and record:
            counts += exported.agreement(record, outputs)
    if differing > (1 + len(samples) // 20 if exported.has_ties else 0):
        raise RunError(
            f"No file was written: on {differing} of {len(samples)} images it did not give the model's outputs. A "
            "model whose Python code branches on its input, or draws random numbers, cannot be exported."
        )
    same, total = counts.tolist()
    if same < _DOUBTFUL_AGREEMENT * total:
        log.info("Many of this model's answers are near ties, which the rounding of a pixel can change.")
    return {
        "images": sum(sample.is_real for sample in samples),
        "agreement": same / total if total else None,
        "compared": total,
        "unit": exported.unit,
        "milliseconds": {name: 1000 * statistics.median(times) for name, times in seconds.items()},
    }


class _Session:
    def __init__(self, content: bytes) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Spinning would slow PyTorch's turn.
        with _refusal_explained():
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(self, given: torch.Tensor) -> dict[str, np.ndarray]:
        with _refusal_explained():
            values = self._session.run(None, {self._session.get_inputs()[0].name: given.numpy()})
        return {output.name: value for output, value in zip(self._session.get_outputs(), values, strict=True)}


@contextmanager
def _refusal_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors have no base class.
        raise RunError(f"This model cannot be exported. onnxruntime says: {str(error)[:300]}") from error


@contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start)


def _is_close(found: np.ndarray, expected: torch.Tensor) -> bool:
    right = expected.numpy()
    if found.shape != right.shape:
        return False
    if right.dtype == bool:
        return bool(np.count_nonzero(found != right) <= 1e-3 * right.size)
    tolerance = 1e-3 * max(1, np.abs(right).max(initial=0)) if right.dtype.kind == "f" else 0
    return bool(np.abs(found - right).max(initial=0) <= tolerance)
