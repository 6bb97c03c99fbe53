"""Autocast and loss scaling for fp32, bf16 and fp16."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from runner.errors import UserError
from runner.training.cpu_half import Fp32Kernels, NarrowConvolutionsInFp32, NarrowGradientsInFp32, has_native_kernels

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    def __init__(self, name: str, device: torch.device, initial_scale: float = 2.0**16) -> None:
        if name == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
            raise UserError("This GPU has no bf16. Use fp16 or fp32.")
        self.name = name
        self.device = device
        self.dtype = _DTYPES[name]
        half_on_cpu = device.type == "cpu" and name != "fp32"
        self.emulated = half_on_cpu and not has_native_kernels(self.dtype)
        # Before Ampere a GPU only stores bf16, and computes with it more slowly than with fp32.
        on_cuda = name == "bf16" and device.type == "cuda"
        self.emulated_by_cuda = on_cuda and not torch.cuda.is_bf16_supported(including_emulation=False)
        self._native_on_cpu = half_on_cpu and not self.emulated
        self.backward_kernels = NarrowGradientsInFp32 if self._native_on_cpu else nullcontext
        # Without the device argument the scaler would turn itself off on a CPU.
        self.scaler = torch.amp.GradScaler(device.type, init_scale=initial_scale, enabled=name == "fp16")
        self.gate_on_device = device.type == "cuda"
        self._one = torch.ones((), device=device)
        self._halted = torch.zeros((), dtype=torch.bool, device=device)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.name == "fp32" else torch.autocast(self.device.type, self.dtype)

    def kernels(self) -> AbstractContextManager[Any]:
        """Returns a context that must wrap the backward pass as well as the forward one."""
        if self._native_on_cpu:
            return NarrowConvolutionsInFp32()
        return Fp32Kernels() if self.emulated else nullcontext()

    def backward(self, loss: torch.Tensor, factor: float = 1.0) -> None:
        """`factor` multiplies the loss scale, for this pass only."""
        with self.backward_kernels():
            self.scaler.scale(loss if factor == 1 else loss * factor).backward()

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        self.scaler.unscale_(optimizer)

    def scale(self) -> torch.Tensor:
        return self.scaler.scale(self._one)

    def step(
        self, optimizer: torch.optim.Optimizer, norm: torch.Tensor, closure: Callable[[], Any] | None = None
    ) -> torch.Tensor | bool:
        """Steps unless the gradient is not finite. Returns whether the scaler skipped the step.

        Without a scaler such a gradient ends the run, and the weights stay as they were for the report.
        """
        before = self.scale()
        if closure is not None:  # The scaler's own step refuses a closure.
            if math.isfinite(norm.item()):
                _step_with(optimizer, closure)
        elif self.scaler.is_enabled():
            self.scaler.step(optimizer)
        elif self.gate_on_device and getattr(optimizer, "_step_supports_amp_scaling", False):
            # Through this flag the scaler tells a fused kernel to do nothing.
            optimizer.found_inf = self._halted.logical_or_(~norm.isfinite()).float()  # type: ignore[attr-defined]
            optimizer.step()
        elif math.isfinite(norm.item()):
            optimizer.step()
        self.scaler.update()
        return self.scaler.is_enabled() and self.scale() < before  # Only a skip lowers the scale. Nothing is read back.


def _step_with(optimizer: torch.optim.Optimizer, closure: Callable[[], Any]) -> None:
    try:
        optimizer.step(closure=closure)
    except RuntimeError as error:
        if "does not require grad" not in str(error):
            raise
        raise UserError(
            f"{type(optimizer).__name__} differentiates a loss or gradient that has no graph. The closure has already "
            "made the backward pass, so remove that call and read each parameter's .grad."
        ) from error
