"""Stand-ins for the CPU's 16-bit kernels, where those are slow or wrong.

Computing in fp32 from the rounded inputs, and rounding the result, is what 16-bit hardware does too:
it accumulates in fp32. So values, overflows and the loss scale behave as they would on such hardware.
"""

import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_HALF = (torch.bfloat16, torch.float16)
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_CONVOLUTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_SLOW = {
    _aten.convolution.default,
    _aten.convolution_backward.default,
    _aten.mm.default,
    _aten.addmm.default,
    _aten.addmm.out,
    _aten.bmm.default,
    _aten.baddbmm.default,
    _aten.baddbmm.out,
    _ATTENTION,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}


def has_native_kernels(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    # oneDNN also claims support where it emulates bf16 with plain AVX-512, and where AVX2 gives it a forward pass only.
    # With AVX-512's fp16 alone, it claims fp16, but a convolution's weight gradient takes 600 times as long as in fp32.
    needed = torch.cpu._is_amx_fp16_supported if dtype == torch.float16 else torch.cpu._is_avx512_bf16_supported
    if platform.machine().lower() in ("x86_64", "amd64") and not needed():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class Fp32Kernels(TorchDispatchMode):
    """Computes in fp32 the operators that take up to fifty times as long on a CPU with no 16-bit instructions.

    Use it under `no_grad`. Under `inference_mode` those operators arrive under other names.
    """

    def replaces(self, func: Any, args: Sequence[Any]) -> bool:
        return func in _SLOW

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.replaces(func, args) or args[0].dtype not in _HALF:
            return func(*args, **kwargs)
        if (out := kwargs.pop("out", None)) is not None:
            return out.copy_(func.overloadpacket(*map(_widen, args), **kwargs))
        dtype = args[0].dtype
        result = func(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})
        if func is _ATTENTION:
            return result[0].to(dtype), result[1]  # The log-sum-exp is fp32 in every precision.
        if isinstance(result, torch.Tensor):
            return result.to(dtype)
        return tuple(part if part is None else part.to(dtype) for part in result)


class NarrowGradientsInFp32(Fp32Kernels):
    """Corrects the backward pass on a CPU with 16-bit instructions.

    In torch 2.14, oneDNN's bf16 weight gradient is garbage for a strided convolution whose output is one column
    wide. A ResNet's last stage on 32 px images is one.
    """

    def replaces(self, func: Any, args: Sequence[Any]) -> bool:
        if func is not _aten.convolution_backward.default:
            return False
        gradient, inputs, _, _, stride, *_ = args
        # In a transposed convolution it is the input that is narrow.
        return stride[-1] > 1 and 1 in (gradient.shape[-1], inputs.shape[-1])


class NarrowConvolutionsInFp32(TorchFunctionMode):
    """Corrects the forward pass on a CPU with 16-bit instructions.

    oneDNN's bf16 output can be wrong for such a convolution too, as for a transformer's patches of an image that is
    one patch wide. Unlike a dispatch mode, this one leaves `torch.compile` working.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in _CONVOLUTIONS or result.dtype not in _HALF or result.shape[-1] != 1:
            return result
        given = dict(zip(_CONVOLUTION_ARGUMENTS, args, strict=False)) | (kwargs or {})
        stride = given.get("stride", 1)
        if (stride if isinstance(stride, int) else stride[-1]) == 1:
            return result
        for name in ("input", "weight", "bias"):
            if given.get(name) is not None:
                given[name] = given[name].to(result.dtype).float()
        with torch.autocast("cpu", enabled=False):
            return func(**given).to(result.dtype)


def _widen(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in _HALF else value
