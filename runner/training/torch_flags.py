"""Sets torch's process-wide flags, and restores them after each job because a sweep's jobs share a process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.backends import cuda, cudnn

from runner.machine import reusing_memory


@dataclass(frozen=True)
class TorchFlags:
    threads: int
    deterministic: bool
    tf32: bool | None = None  # None leaves torch's setting as it is.
    cudnn_benchmark: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), cudnn.benchmark
        tf32_before = _tf32_in_effect()
        if self.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        self._set(self.threads, self.deterministic, self.cudnn_benchmark, (bool(self.tf32), bool(self.tf32)))
        try:
            with reusing_memory():
                yield
        finally:
            self._set(*before, tf32_before)

    def _set(self, threads: int, deterministic: bool, benchmark: bool, tf32: tuple[bool, bool]) -> None:
        torch.set_num_threads(threads)
        if deterministic != torch.are_deterministic_algorithms_enabled():  # The setter imports the compiler.
            torch.use_deterministic_algorithms(deterministic)
        cudnn.benchmark = benchmark
        if self.tf32 is not None:
            # The allow_tf32 names set the fp32_precision flags too. torch.compile refuses a mixture of the two.
            cudnn.allow_tf32, cuda.matmul.allow_tf32 = tf32


def in_effect(device: torch.device) -> dict[str, object]:
    """Returns, for the run's record, which operations the GPU computes in TF32 and whether cuDNN times its kernels."""
    if device.type != "cuda":
        return {"tf32": [], "cudnn_benchmark": False}
    kinds = [kind for kind, on in zip(("convolutions", "matrix products"), _tf32_in_effect(), strict=True) if on]
    has_tf32 = torch.cuda.get_device_capability(device) >= (8, 0)
    return {"tf32": kinds if has_tf32 else [], "cudnn_benchmark": cudnn.benchmark}


def _tf32_in_effect() -> tuple[bool, bool]:
    """Returns whether TF32 is allowed for convolutions, and whether it is for matrix products."""
    return cudnn.conv.fp32_precision == "tf32", cuda.matmul.fp32_precision == "tf32"  # type: ignore[attr-defined]
