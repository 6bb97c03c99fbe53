"""Exports a trained run to ONNX, and keeps the file only if it gives the model's answers."""

import logging
from pathlib import Path
from typing import Any

from runner import extras
from runner.errors import UserError
from runner.inference.evaluate import calibrated, load_split
from runner.inference.export_check import check, samples_of
from runner.inference.load import Trained
from runner.inference.onnx_file import onnx_file
from runner.inference.onnx_steps import preparing
from runner.storage.outputs import require_writable
from runner.tasks.builtin import require_builtin
from runner.tasks.exported import preprocessing_metadata

log = logging.getLogger(__name__)

AS_EXPORTED = ("trainer.device=cpu", "trainer.eval_amp=fp32", "data.eval_batch_size=1", "data.workers=0")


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
    samples = list(samples_of(trained, split))
    log.info(f"Exporting, and checking the file on {sum(one.is_real for one in samples)} validation images.")
    steps = None if raw else preparing(prep)
    metadata = {"classes": trained.classes, "preprocessing": preprocessing_metadata(prep), **exported.metadata}
    content = onnx_file(exported, samples[0].pixels, samples[0].image, prep.keeps_shape, steps, metadata)
    measured = check(trained, exported, samples, content, steps)
    outputs.write({out: content})
    return {"file": str(out), "bytes": len(content), "outputs": list(exported.outputs)} | measured
