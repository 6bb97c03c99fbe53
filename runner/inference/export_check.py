"""Holds an exported file's outputs against the model's, on a few images."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from runner.errors import RunError
from runner.inference.export_inputs import Sample
from runner.inference.load import Trained
from runner.inference.onnx_session import Session
from runner.inference.top_k_ties import FileChoices
from runner.tasks.builtin import Exported

_PIXEL_LEVELS = 0.5  # Two libraries' rounding can explain a mean gap of this many of the 255 levels.
_TOLERANCE = 1e-3
_UNPAIRED = 0.05  # A near tie among a detector's proposals or queries may replace this fraction of an image's objects.


class Check:
    def __init__(self, trained: Trained, exported: Exported, samples: Sequence[Sample], raw: bool) -> None:
        self._trained, self._exported, self._samples, self._raw = trained, exported, samples, raw
        self._real = [sample for sample in samples if sample.is_real]
        task, context = trained.task, trained.context(min_score=None)
        with torch.no_grad():
            predictions = (task.predict(trained.model, exported.comparable(sample.batch)) for sample in self._real)
            self._records = [task.prediction_records(prediction, context)[0] for prediction in predictions]

    def require_equal(self, file: Session, steps: Session | None) -> float:
        """Raises RunError if the fp32 file is wrong. Returns the milliseconds that PyTorch took for an image.

        `steps` is the part of the file that prepares an image, if it has one. The steps and the network must each equal
        ours. Together they may differ, where rounding tips a near tie.
        """
        exported, samples = self._exported, self._samples
        tolerance = _PIXEL_LEVELS / (255 * min(self._trained.preprocessing.before_model().std))
        faults: list[str] = []
        seconds: list[float] = []
        choices = FileChoices(file)
        for sample in samples:
            pixels = torch.from_numpy(steps.run(sample.image)["pixels"]) if steps else sample.pixels
            if pixels.shape != sample.pixels.shape or (pixels - sample.pixels).abs().mean() > tolerance:
                raise RunError("No file was written: its resizing does not give the pixels that the model gets here.")
            with _timed(seconds):
                expected = self._expected(pixels, sample)
            found = file.run(sample.given(self._raw))
            if exported.has_ties and _difference(found, expected, has_ties=True):
                with choices.followed_on(sample.given(self._raw)):
                    expected = self._expected(pixels, sample)
            if fault := _difference(found, expected, exported.has_ties):
                faults.append(fault)
        if len(faults) > (1 + len(samples) // 20 if exported.has_ties else 0):
            raise RunError(
                f"No file was written: on {len(faults)} of {len(samples)} images it did not give the model's outputs. "
                f"On the first, {faults[0]}. A model whose Python code branches on its input, or draws random numbers, "
                "cannot be exported."
            )
        return 1000 * statistics.median(seconds)

    @torch.no_grad()
    def _expected(self, pixels: torch.Tensor, sample: Sample) -> dict[str, np.ndarray]:
        exported = self._exported
        given = exported.module(pixels, sample.image) if exported.takes_image else exported.module(pixels)
        values = given if isinstance(given, tuple) else [given]
        return {name: value.numpy() for name, value in zip(exported.outputs, values, strict=True)}

    def measure(self, file: Session) -> tuple[dict[str, Any], float]:
        """Returns the file's agreement with `predict`, and the milliseconds that it takes for an image."""
        counts = np.zeros(2, dtype=int)
        seconds: list[float] = []
        file.run(self._real[0].given(self._raw))  # The first run also allocates.
        for sample, record in zip(self._real, self._records, strict=True):
            with _timed(seconds):
                outputs = file.run(sample.given(self._raw))
            if record:
                counts += self._exported.agreement(record, outputs)
        same, total = counts.tolist()
        agreement = {"images": len(self._real), "agreement": same / total if total else None, "compared": total}
        return agreement | {"unit": self._exported.unit}, 1000 * statistics.median(seconds)


@contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start)


def _difference(found: dict[str, np.ndarray], expected: dict[str, np.ndarray], has_ties: bool) -> str | None:
    """Says how the file's outputs differ from the model's, if they do by more than rounding."""
    if has_ties:
        ours, theirs = _paired_rows(found, expected)
        count = max(len(value) for value in (*found.values(), *expected.values()))
        if count - len(ours) > _UNPAIRED * count:
            return f"{count - len(ours)} of {count} objects differ"
        found = {name: value[ours] for name, value in found.items()}
        expected = {name: value[theirs] for name, value in expected.items()}
    for name, right in expected.items():
        if found[name].shape != right.shape:
            return f"{name} has the shape {found[name].shape} and not {right.shape}"
        if right.dtype == bool:
            if (differing := np.count_nonzero(found[name] != right)) > _TOLERANCE * right.size:
                return f"{differing / right.size:.1%} of {name} differs"
        elif not (gap := np.abs(found[name] - right).max(initial=0)) <= _allowed_gap(right):
            return f"{name} is off by {gap:.3g}, in values of up to {np.abs(right).max():.3g}"
    return None


def _allowed_gap(right: np.ndarray) -> float:
    return _TOLERANCE * max(1, np.abs(right).max(initial=0)) if right.dtype.kind == "f" else 0.5


def _paired_rows(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of each side that are equal. Two libraries put objects with equal scores in other orders."""
    gaps = {name: _allowed_gap(right) for name, right in expected.items() if right.ndim <= 2}
    tables = (np.column_stack([side[name] / gap for name, gap in gaps.items()]) for side in (found, expected))
    distances = cdist(*(np.nan_to_num(table, nan=1e9) for table in tables), "chebyshev")
    ours, theirs = linear_sum_assignment(np.where(distances <= 1, distances, 1e6))
    equal = distances[ours, theirs] <= 1
    return ours[equal], theirs[equal]
