"""Makes a folded ONNX model smaller, with its layers in fp16 or int8. All else, box arithmetic too, stays fp32."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from runner.inference.onnx_editing import Rewrite
from runner.inference.onnx_layers import Layer, first_heads, heads_of, layers_of
from runner.inference.onnx_session import watching

_FLOAT = 1
# A layer computes in int8 if rounding adds at most this much noise to its typical channel. Each is tried in turn.
_NOISE_LIMITS = (0.16, 0.08, 0.04, 0.02)
_MAX_DRIFT = 0.08  # the error that the heads' outputs may have, as a fraction of their standard deviation
# A weight's largest integer. Without VNNI, an x86 CPU sums two products in 16 bits, which larger ones would overflow.
_MULTIPLIED, _STORED = 64, 127


@dataclass(frozen=True)
class Smaller:
    model: Any
    layers: int
    integer_layers: int = 0  # These compute in int8. The others have their weights widened when the file is loaded.


def in_fp16(model: Any) -> Iterator[Smaller]:
    """Yields the model with its weights stored in fp16. A runtime chooses the arithmetic that suits its device."""
    layers, rewrite = layers_of(model), Rewrite(model)
    for node in model.graph.node:
        inputs = list(node.input)
        if (layer := layers.get(node.output[0])) and np.abs(layer.weight).max() <= np.finfo(np.float16).max:
            inputs[1] = rewrite.add("Cast", layer.weight.astype(np.float16), to=_FLOAT)
        rewrite.keep(node, inputs)
    yield Smaller(rewrite.finished(), len(layers))


def in_int8(model: Any, inputs: Sequence[torch.Tensor]) -> Iterator[Smaller]:
    """Yields the model with as many integer layers as its outputs on these inputs allow, and then with none.

    The weights are int8 either way. What ruins ViTs and ConvNeXts is the rounding of activations, where a few channels
    are a hundred times larger than the rest, so that is decided layer by layer.
    """
    layers = layers_of(model)
    heads = heads_of(model, layers)
    calibrated = _Calibrated(model, layers, inputs)
    noise = calibrated.noise(name for name in layers if name not in heads)

    def outputs_of(version: Any) -> list[np.ndarray]:
        session = watching(version, first_heads(model, heads))
        by_input = [session.run(given).values() for given in inputs[::2]]
        return [np.concatenate([value.ravel() for value in values]) for values in zip(*by_input, strict=True)]

    choices = dict.fromkeys(frozenset(name for name in noise if noise[name] <= limit) for limit in _NOISE_LIMITS)
    expected = outputs_of(model) if any(choices) else []
    for chosen in filter(None, choices):
        candidate = calibrated.quantised(chosen)
        if _drift(outputs_of(candidate), expected) <= _MAX_DRIFT:
            yield Smaller(candidate, len(layers), len(chosen))
            break
    yield Smaller(calibrated.quantised(()), len(layers))


def _drift(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    if [one.shape for one in found] != [one.shape for one in expected]:
        return np.inf
    error = sum(float(np.square(ours - right).sum()) for ours, right in zip(found, expected, strict=True))
    return (error / max(sum(float(right.var()) * right.size for right in expected), 1e-30)) ** 0.5


@dataclass(frozen=True)
class _Channels:
    """What a tensor held during calibration, with a value for each channel."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    square: np.ndarray  # the mean square

    def scaled(self, gains: np.ndarray) -> "_Channels":
        return _Channels(self.low * gains, self.high * gains, self.mean * gains, self.square * gains**2)

    def grid(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the step and the zero point of 256 levels that span these values and zero."""
        low, high = min(self.low.min(), 0), max(self.high.max(), 0)
        step = max((high - low) / 255, 1e-8)
        return np.array(step, np.float32), np.array(round(-low / step), np.uint8)

    def noise(self) -> float:
        """Returns the error of rounding to that grid, as a fraction of the median live channel's values."""
        live = self.square[self.square > 0]
        return float(self.grid()[0] / np.sqrt(12 * np.median(live))) if len(live) else np.inf


def _observed(model: Any, axes: Mapping[str, int], inputs: Sequence[torch.Tensor]) -> dict[str, _Channels]:
    """Runs the model, and describes each tensor along its axis of channels, unless it is empty or not finite."""
    session = watching(model, axes)
    seen: dict[str, list[np.ndarray]] = {}
    for given in inputs:
        for name, value in session.run(given).items():
            if value.size:  # A mask head gets nothing from an image with no objects.
                rest = tuple(np.delete(np.arange(value.ndim), axes[name]))
                figures = [value.min(rest), value.max(rest), value.mean(rest), np.square(value).mean(rest)]
                seen.setdefault(name, []).append(np.stack(figures))
    stacked = {name: np.stack(figures, axis=1) for name, figures in seen.items() if np.isfinite(figures).all()}
    return {
        name: _Channels(low.min(0), high.max(0), mean.mean(0), square.mean(0))
        for name, (low, high, mean, square) in stacked.items()
    }


class _Calibrated:
    """Writes a model in ONNX's QDQ form, in which a runtime computes in integers what lies between such nodes."""

    def __init__(self, model: Any, layers: Mapping[str, Layer], inputs: Sequence[torch.Tensor]) -> None:
        self._model, self._layers = model, layers
        self._uses = Counter(layer.node.input[1] for layer in layers.values())
        axes = {name: 1 if layer.is_convolution else -1 for layer in layers.values() for name in _rounded_by(layer)}
        self._seen = _observed(model, axes, inputs) if layers else {}

    def noise(self, names: Iterator[str]) -> dict[str, float]:
        """Returns the noise that integer arithmetic would add to each of these layers.

        Layers that share a weight, as a detector's head does across scales, get one value, so that it is stored once.
        """
        weights = {name: self._layers[name].node.input[1] for name in names}
        worst: dict[str, float] = {}
        for name, weight in weights.items():
            worst[weight] = max(worst.get(weight, 0), self._noise_of(self._layers[name]))
        return {name: worst[weight] for name, weight in weights.items()}

    def quantised(self, integer: Collection[str]) -> Any:
        """Returns the model with every weight in int8, and with the `integer` layers computing in it."""
        rewrite = Rewrite(self._model)
        # A convolution's tensors are rounded for all their readers, so that sums and pools between two stay in int8.
        convolutions = [self._layers[name] for name in integer if self._layers[name].is_convolution]
        shared = {name for layer in convolutions for name in _rounded_by(layer)}
        for node in self._model.graph.node:
            inputs = [_rounded(rewrite, name, self._seen[name]) if name in shared else name for name in node.input]
            if layer := self._layers.get(node.output[0]):
                write = self._integer_inputs if node.output[0] in integer else self._float_inputs
                written = write(rewrite, layer, inputs[0])
                inputs[: len(written)] = written
            rewrite.keep(node, inputs)
        return rewrite.finished()

    def _noise_of(self, layer: Layer) -> float:
        if layer.node.op_type == "ConvTranspose" or not self._seen.keys() >= set(_rounded_by(layer)):
            return np.inf
        if layer.is_convolution:
            return max(self._seen[name].noise() for name in _rounded_by(layer))
        return self._seen[layer.source].scaled(self._gains(layer)).noise()

    def _gains(self, layer: Layer) -> np.ndarray:
        """Returns a factor for each input channel of a matrix product, whose weights are divided by it.

        This is SmoothQuant: the weights take on half of the channels' spread in size.
        """
        seen = self._seen[layer.source]
        if self._uses[layer.node.input[1]] > 1:
            return np.ones_like(seen.mean)
        sizes = np.abs(layer.weight).max(axis=layer.axis), np.maximum(-seen.low, seen.high)
        weights, values = (np.maximum(size, max(0.01 * np.median(size), 1e-6)) for size in sizes)
        return np.sqrt(weights / values)

    def _float_inputs(self, rewrite: Rewrite, layer: Layer, source: str) -> list[str]:
        # onnxruntime would repeat a DequantizeLinear for every image, but computes these nodes once.
        integers, steps = _integers(layer.weight, layer.axis, _STORED)
        weight = rewrite.add("Mul", rewrite.add("Cast", integers, to=_FLOAT), steps)
        bias = self._corrected_bias(layer, integers * steps)
        return [source, weight] if bias is None else [source, weight, rewrite.constant(bias)]

    def _integer_inputs(self, rewrite: Rewrite, layer: Layer, source: str) -> list[str]:
        seen, spread = self._seen[layer.source], np.ones((), np.float32)
        if not layer.is_convolution:
            gains = self._gains(layer)
            seen, spread = seen.scaled(gains), np.expand_dims(gains, layer.axis)
            source = _rounded(rewrite, rewrite.add("Mul", source, gains), seen)
        step = seen.grid()[0]
        # The bias is counted in the product of the two steps, and must fit in 32 bits though the weights be near zero.
        least = 0 if layer.bias is None else np.abs(layer.bias) / (step * 2**30)
        integers, steps = _integers(layer.weight / spread, layer.axis, _MULTIPLIED, least)
        zeros = np.zeros(steps.size, np.int8)
        inputs = [source, rewrite.add("DequantizeLinear", integers, steps.ravel(), zeros, axis=layer.axis)]
        if (bias := self._corrected_bias(layer, integers * steps * spread)) is not None:
            unit = step * steps.ravel()
            inputs.append(rewrite.add("DequantizeLinear", np.rint(bias / unit).astype(np.int32), unit, axis=0))
        return inputs

    def _corrected_bias(self, layer: Layer, rounded: np.ndarray) -> np.ndarray | None:
        """Returns a bias that makes up for the mean error of the rounded weight."""
        if layer.bias is None or layer.source not in self._seen or layer.node.op_type == "ConvTranspose":
            return layer.bias
        error = np.moveaxis(layer.weight - rounded, layer.axis, 0)
        error = error.reshape(*error.shape[:2], -1).sum(axis=2)
        by_group = self._seen[layer.source].mean.reshape(-1, error.shape[1])
        return layer.bias + (error * by_group.repeat(len(error) // len(by_group), axis=0)).sum(axis=1)


def _rounded_by(layer: Layer) -> list[str]:
    """Returns the tensors that an integer layer rounds. onnxruntime has no integer convolution that gives floats."""
    return [layer.source, layer.result] if layer.is_convolution else [layer.source]


def _rounded(rewrite: Rewrite, tensor: str, seen: _Channels) -> str:
    return rewrite.add("DequantizeLinear", rewrite.add("QuantizeLinear", tensor, *seen.grid()), *seen.grid())


def _integers(weight: np.ndarray, axis: int, largest: int, least_step: Any = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weight as int8, and the step of each output channel in a shape that multiplies it."""
    sizes = np.abs(weight).max(axis=tuple(np.delete(np.arange(weight.ndim), axis)), keepdims=True)
    steps = np.maximum(sizes.ravel() / largest, np.maximum(least_step, 1e-12)).astype(np.float32).reshape(sizes.shape)
    return np.rint(weight / steps).astype(np.int8), steps
