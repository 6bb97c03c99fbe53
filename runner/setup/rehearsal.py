"""Tries a run's steps and evaluation before it trains, on objects that are then thrown away.

The run then builds its own, and seeds each random stream where it uses it. So a rehearsal leaves no trace in it.
"""

import itertools
import logging
import math
import traceback
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils._pytree import tree_flatten_with_path

from runner.data.datasets import InMemory
from runner.data.preprocessing import Sizes
from runner.data.subsets import spaced_indices
from runner.errors import describe, is_out_of_memory, not_deterministic
from runner.loading.batches import Loader, Request
from runner.models.batchnorm import tracking_batchnorm
from runner.seeds import derive, seed_globals
from runner.setup.batches import eval_batch_size
from runner.setup.data import data_options
from runner.setup.experiment import Experiment, build_experiment
from runner.setup.resolve import Resolved
from runner.training import hardware
from runner.training.evaluation import predict_batch
from runner.training.hardware import Placement
from runner.training.loop import take_step
from runner.training.world import World

_SPREAD = 32  # This many samples from all over a split are searched for the largest.
_DRAWS = 12  # A sample that is likely to be the largest is augmented this many times.


class Rehearsal:
    """Each rank rehearses its own part of the batch alone, so that one that fails leaves no other waiting."""

    def __init__(self, resolved: Resolved, place: Placement, with_the_largest: bool) -> None:
        """`with_the_largest` searches the data for the samples that need the most memory."""
        self._resolved, self._place = resolved, replace(place, world=World())
        self._with_the_largest = with_the_largest
        self._samples: dict[str, Request] = {}  # by split
        self.has_batchnorm = False  # This is known once a model has been built.

    def run(self, accumulate: int) -> float | None:
        """Raises what the run would raise. Returns the most memory that it would hold on a GPU, in MB."""
        try:
            with _without_log(), _naming_roi_align():
                return self._run(accumulate)
        except Exception as error:
            if is_out_of_memory(error):  # Its frames hold the model, and the next attempt needs that memory.
                for link in filter(None, (error, error.__cause__)):
                    traceback.clear_frames(link.__traceback__)
            raise
        finally:
            hardware.release_memory()
            hardware.peak_memory_mb(self._place.device)  # This resets the peak.

    def _run(self, accumulate: int) -> float | None:
        experiment = self._experiment(accumulate)
        state, device = experiment.state, self._place.device
        self.has_batchnorm = bool(tracking_batchnorm(state.model))
        with closing(self._steps(experiment)) as steps:
            # The optimizer makes its state in the first round, and cuDNN tries kernels that take all memory there is.
            for count in (1, math.ceil(len(self._samples_of("train", experiment.train_batches.loader)) / accumulate)):
                hardware.peak_memory_mb(device)
                for micro_batches in itertools.islice(steps, count):
                    _take_a_watched_step(experiment, micro_batches)
                self._evaluate(experiment)
        peak = hardware.peak_memory_mb(device)
        if peak is not None and self._resolved.config.trainer.ranks > 1:  # DDP keeps a copy of the gradients.
            peak += sum(parameter.nbytes for parameter in state.optimizer.parameters.values()) / 2**20
        return peak

    def _experiment(self, accumulate: int) -> Experiment:
        resolved = self._resolved
        config = resolved.config.with_values({"trainer.accumulate": accumulate})
        values = {
            "data.batch_size": config.data.batch_size // config.trainer.ranks,
            "data.eval_batch_size": eval_batch_size(config),
            "data.workers": 0,
            "trainer.head_fit_images": None,
            "trainer.initial_loss_scale": 1.0,  # In a step that fp16 skips, the optimizer makes no state.
            "trainer.compile": False,  # The compiler would remember these shapes, and then choose other kernels.
        }
        experiment = build_experiment(replace(resolved, config=config.with_values(values)), self._place)
        experiment.state.step_metrics.each_step = False  # The run itself reports a divergence.
        for module in experiment.state.model.modules():
            if sides := getattr(module, "training_sides", None):  # A detector draws one of these for each batch.
                vars(module)["training_sides"] = [max(sides)]
        if checkpoint := resolved.resumed:
            with suppress(RuntimeError):  # It also reports weights that do not fit.
                experiment.state.model.load_state_dict(checkpoint.training_model or checkpoint.model)
        return experiment

    def _steps(self, experiment: Experiment) -> Generator[list[Any], None, None]:
        batches = experiment.train_batches
        size = batches.order.clock.batch_size // batches.accumulate
        with closing(self._batches("train", batches.loader, size)) as micro_batches:
            while True:
                yield list(itertools.islice(micro_batches, batches.accumulate))

    def _evaluate(self, experiment: Experiment) -> None:
        state = experiment.state
        model = state.candidates()["val"].eval()
        for name, batches in experiment.eval_batches.items():
            size = min(batches.batch_size, len(batches.dataset))
            count = math.ceil(len(self._samples_of(name, batches.loader)) / size)
            with closing(self._batches(name, batches.loader, size)) as made:
                for batch in itertools.islice(made, count):
                    predict_batch(model, state.task, batch, experiment.eval_precision, size)
        model.train()

    def _batches(self, split: str, loader: Loader, size: int) -> Generator[Any, None, None]:
        """Yields batches of the split's chosen samples, without end."""
        samples = itertools.cycle(self._samples_of(split, loader))
        requests = (list(itertools.islice(samples, size)) for _ in itertools.count())
        if isinstance(loader.dataset, InMemory):
            yield from (loader.dataset.batch(np.array([index for index, _ in request])) for request in requests)
        else:
            yield from loader.load(requests)

    def _samples_of(self, split: str, loader: Loader) -> Request:
        if split not in self._samples:
            searches = self._with_the_largest and not isinstance(loader.dataset, InMemory)
            found = _largest_samples(loader.dataset, self._likely_largest(split)) if searches else []
            self._samples[split] = found or [(0, 0)]
        return self._samples[split]

    def _likely_largest(self, name: str) -> list[int]:
        """Returns the items that the labels show to be the tallest, the widest and the one with the most objects."""
        split = self._resolved.data.splits[name]
        if split.aspect_ratios() is None:  # The model sees every image in one shape.
            return []
        items = split.training_samples(data_options(Sizes, self._resolved.config)) if name == "train" else split
        likely = [int(np.argmax([np.size(own) for own in items.labels()]))]
        if (ratios := items.aspect_ratios()) is not None:
            likely += [int(ratios.argmin()), int(ratios.argmax())]
        return likely * _DRAWS if name == "train" else likely


def _take_a_watched_step(experiment: Experiment, micro_batches: list[Any]) -> None:
    state = experiment.state
    seen = take_step(state, micro_batches, watched=bool(state.watchers))
    if seen is None:
        return
    for watcher in state.watchers:
        try:
            watcher.measure(seen)
        except Exception as error:  # The run turns off a watcher that fails, and says why.
            if is_out_of_memory(error):
                raise


def _largest_samples(dataset: Any, likely: list[int]) -> Request:
    """Returns the samples whose tensors are the longest along some axis, such as the tallest image and the widest.

    A detector pads a batch to the size of both, and needs memory for each object too.
    """
    spread = spaced_indices(len(dataset), _SPREAD).tolist()
    longest: dict[tuple[str, int], tuple[int, tuple[int, int]]] = {}
    for draw, index in enumerate([*spread, *likely]):
        seed_globals(seed := derive("rehearsal", draw))
        for path, leaf in tree_flatten_with_path(dataset[index])[0]:
            for axis, length in enumerate(getattr(leaf, "shape", ())):
                if length > longest.get((str(path), axis), (0,))[0]:
                    longest[str(path), axis] = length, (index, seed)
    return list(dict.fromkeys(sample for _, sample in longest.values()))


@contextmanager
def _without_log() -> Iterator[None]:
    """The run says all of it again when it builds its own objects."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def _naming_roi_align() -> Iterator[None]:
    """On a GPU, torchvision compiles a deterministic RoIAlign at its first use. The compiler's errors never say so."""
    try:
        yield
    except Exception as error:
        functions = {frame.name for frame in traceback.extract_tb(error.__traceback__)}
        if "roi_align" not in functions or "compile_hook" not in functions or is_out_of_memory(error):
            raise
        reason = describe(error).partition("\n")[0]
        raise not_deterministic(
            f"roi_align has one only if Triton and a C compiler can build it, and that failed ({reason})"
        ) from error
