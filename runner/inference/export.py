"""Exports a trained run to ONNX, and keeps the file only if it gives the model's answers."""

import json
import logging
import statistics
import time
from collections.abc import Callable, Iterator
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
from runner.inference.onnx_file import finished, joined, network
from runner.inference.onnx_steps import preparing
from runner.storage.outputs import require_writable
from runner.tasks.builtin import require_builtin
from runner.tasks.exported import Exported, preprocessing_metadata
from runner.tasks.kinds import unlabelled_split

log = logging.getLogger(__name__)

AS_EXPORTED = ("trainer.device=cpu", "trainer.eval_amp=fp32", "data.eval_batch_size=1", "data.workers=0")
_IMAGES = 32
_PIXEL_LEVELS = 0.5  # the mean gap of 255 that two libraries' rounding can explain
_DOUBTFUL = 0.95


@dataclass(frozen=True)
class _Sample:
    image: torch.Tensor  # height x width x 3
    batch: Any  # as the runner prepares it
    is_real: bool = True

    @property
    def pixels(self) -> torch.Tensor:
        return self.batch[0][0][None].contiguous()


def require_exportable(out: Path) -> None:
    for module in ("onnx", "onnxruntime", "onnxscript"):
        extras.ensure(module, "onnx", "Exporting")
    if out.suffix.lower() != ".onnx":
        raise UserError(f"--out must name an .onnx file, not {out.name}.")
    require_writable(out, "--out")


def export(trained: Trained, out: Path, raw: bool, overwrite: bool = False) -> dict[str, Any]:
    """`trained` is opened with AS_EXPORTED. Returns what the check measured."""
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
    context = trained.context(min_score=None)
    exported = require_builtin(trained.task, "Exporting").for_export(trained.model, context, raw)
    exported.module.eval().requires_grad_(False)
    samples = list(_samples(trained, split))
    log.info(f"Exporting, and checking the file on {sum(one.is_real for one in samples)} validation images.")
    model = network(exported, samples[0].pixels, samples[0].image, prep.keeps_shape, raw and not prep.keeps_shape)
    steps = None if raw else preparing(prep)
    metadata = {"classes": trained.classes, "preprocessing": preprocessing_metadata(prep), **exported.metadata}
    content = finished(joined(steps, model) if steps else model, {k: json.dumps(v) for k, v in metadata.items()})
    measured = _check(
        trained, exported, context, samples, _session(content), steps and _session(steps.SerializeToString())
    )
    outputs.write({out: content})
    return {"file": str(out), "bytes": len(content), "outputs": list(exported.outputs)} | measured


def _samples(trained: Trained, split: Split) -> Iterator[_Sample]:
    chosen = np.unique(np.linspace(0, len(split) - 1, _IMAGES).astype(int))
    if not trained.preprocessing.is_known:
        with trained.running(split.take(chosen), trained.preprocessing) as batches:
            for batch in batches.shard():
                if not isinstance(batch, list | tuple) or not isinstance(batch[0], torch.Tensor):
                    raise UserError("This model cannot be exported: its input is not one tensor.")
                yield _Sample(batch[0], batch)
        return
    images: list[Any] = [split.picture(index, 1000) for index in chosen.tolist()]
    # A set may have one size throughout, and objects everywhere. The file must not depend on either.
    first, real = images[0], len(images)
    images += [first[:, : 1 + first.shape[1] * 2 // 3], first[:, :, : 1 + first.shape[2] // 2], first * 0]
    made = unlabelled_split(store_of(images), trained.preprocessing, trained.classes)
    with trained.running(made, trained.preprocessing) as batches:
        for index, (image, batch) in enumerate(zip(images, batches.shard(), strict=True)):
            yield _Sample(image.permute(1, 2, 0).contiguous(), batch, index < real)


_Session = Callable[[torch.Tensor], dict[str, np.ndarray]]


def _session(content: bytes) -> _Session:
    import onnxruntime

    def guarded(work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:  # its errors have no base class
            raise RunError(f"This model cannot be exported. onnxruntime says: {str(error)[:300]}") from error

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it would slow PyTorch's turn
    session = guarded(lambda: onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"]))
    name, outputs = session.get_inputs()[0].name, [output.name for output in session.get_outputs()]
    return lambda given: dict(zip(outputs, guarded(lambda: session.run(None, {name: given.numpy()})), strict=True))


def _check(
    trained: Trained,
    exported: Exported,
    context: dict[str, Any],
    samples: list[_Sample],
    whole: _Session,
    steps: _Session | None,
) -> dict[str, Any]:
    """The steps and the network must each equal ours. Together they may differ, where rounding tips a near tie."""
    task, level = trained.task, 1 / (255 * min(trained.preprocessing.before_model().std))
    counts, differing, ours, theirs = np.zeros(2, dtype=int), 0, [], []
    for sample in samples:
        pixels = torch.from_numpy(steps(sample.image)["pixels"]) if steps else sample.pixels
        if pixels.shape != sample.pixels.shape or (pixels - sample.pixels).abs().mean() > _PIXEL_LEVELS * level:
            raise RunError("No file was written: its resizing does not give the pixels that the model gets here.")
        start = time.perf_counter()
        outputs = whole(sample.image if steps else pixels)
        middle = time.perf_counter()
        with torch.no_grad():
            expected = exported.module(*(pixels, sample.image)[: 1 + exported.takes_image])
            theirs.append(middle - start)
            ours.append(time.perf_counter() - middle)
            (record,) = task.prediction_records(task.predict(trained.model, exported.comparable(sample.batch)), context)
        expected = expected if isinstance(expected, tuple) else (expected,)
        differing += not all(map(_is_close, outputs.values(), expected))
        if sample.is_real and record:
            counts += exported.agreement(record, outputs)
    if differing > (1 + len(samples) // 20 if exported.has_ties else 0):
        raise RunError(
            f"No file was written: on {differing} of {len(samples)} images it did not give the model's outputs. A "
            "model whose Python code branches on its input, or draws random numbers, cannot be exported."
        )
    same, total = counts.tolist()
    if same < _DOUBTFUL * total:
        log.warning("Many of this model's answers are near ties, which the rounding of a pixel can change.")
    return {
        "images": sum(sample.is_real for sample in samples),
        "agreement": same / total if total else None,
        "compared": total,
        "unit": exported.unit,
        "milliseconds": {"onnxruntime": 1000 * statistics.median(theirs), "torch": 1000 * statistics.median(ours)},
    }


def _is_close(found: np.ndarray, expected: torch.Tensor) -> bool:
    right = expected.numpy()
    if found.shape != right.shape:
        return False
    if right.dtype == bool:
        return bool(np.count_nonzero(found != right) <= 1e-3 * right.size)
    return bool(
        np.abs(found - right).max(initial=0) <= 1e-3 * max(1, np.abs(right).max(initial=0)) * (right.dtype.kind == "f")
    )
