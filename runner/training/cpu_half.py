"""The fast route for bf16 and fp16 on a CPU with no 16-bit instructions.

There, 16-bit convolution and matrix products are up to fifty times slower than fp32. Computing them
in fp32 from the rounded inputs, and rounding the result, is what 16-bit hardware does too: it
accumulates in fp32. So values, overflows and the loss scale behave as they would on such hardware.
"""

import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_HALF = (torch.bfloat16, torch.float16)
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_SLOW = {
    _aten.convolution.default,
    _aten.convolution_backward.default,
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten.baddbmm.default,
    _ATTENTION,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


def has_native_kernels(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # On x86, oneDNN also reports bf16 as supported where it only emulates it with AVX-512.
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    emulated = x86 and torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and not emulated


class Fp32Kernels(TorchDispatchMode):
    """Use under `no_grad`, not `inference_mode`, where these operators arrive under other names."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _SLOW or args[0].dtype not in _HALF:
            return func(*args, **kwargs)
        dtype = args[0].dtype
        result = func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})
        if func is _ATTENTION:
            return result[0].to(dtype), result[1]  # the log-sum-exp is fp32 in every precision
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        return tuple(part if part is None else part.to(dtype) for part in result)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALF else value
