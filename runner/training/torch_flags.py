"""torch's process-wide switches. They are restored after each job, because the jobs of a sweep share a process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch.backends import cuda, cudnn

from runner.machine import reusing_memory


@dataclass(frozen=True)
class TorchFlags:
    threads: int
    deterministic: bool
    tf32: bool | None = None  # None leaves it as it is
    cudnn_benchmark: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = replace(
            self,
            threads=torch.get_num_threads(),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            cudnn_benchmark=cudnn.benchmark,
        )
        tf32_before = _tf32_in_effect()
        if self.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        self._set((bool(self.tf32),) * 2)
        try:
            with reusing_memory():
                yield
        finally:
            before._set(tf32_before)

    def _set(self, tf32: tuple[bool, ...]) -> None:
        torch.set_num_threads(self.threads)
        if self.deterministic != torch.are_deterministic_algorithms_enabled():  # the setter imports the compiler
            torch.use_deterministic_algorithms(self.deterministic)
        cudnn.benchmark = self.cudnn_benchmark
        if self.tf32 is not None:  # by the older names, which set both: torch.compile refuses to read a mixture
            cudnn.allow_tf32, cuda.matmul.allow_tf32 = tf32


def in_effect(device: torch.device) -> dict[str, object]:
    """For the record: what a GPU computes in TF32, and whether its kernels are timed."""
    if device.type != "cuda":
        return {"tf32": [], "cudnn_benchmark": False}
    kinds = [kind for kind, on in zip(("convolutions", "matrix products"), _tf32_in_effect(), strict=True) if on]
    has_tf32 = torch.cuda.get_device_capability(device) >= (8, 0)
    return {"tf32": kinds if has_tf32 else [], "cudnn_benchmark": cudnn.benchmark}


def _tf32_in_effect() -> tuple[bool, bool]:
    return cudnn.conv.fp32_precision == "tf32", cuda.matmul.fp32_precision == "tf32"  # type: ignore[attr-defined]
