"""Lets a model break its ties as its exported file does.

A DETR starts its queries from the cells with the highest scores. On a plain background, or early in training, many
cells tie, so rounding decides which boxes it gives, and a right file would seem wrong.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from runner.inference.onnx_session import Session, watching

_ROUNDING = 1e-4  # Two values tie if they differ by no more than this.


class FileChoices:
    """Reads which elements each of a file's TopK operators takes."""

    def __init__(self, file: Session) -> None:
        self._file = file

    @cached_property
    def _session(self) -> Session | None:
        import onnx

        model = onnx.load_from_string(self._file.content)
        names = [node.output[1] for node in model.graph.node if node.op_type == "TopK"]
        return watching(model, names) if names else None

    def followed_on(self, given: torch.Tensor) -> TorchFunctionMode:
        """Returns a context in which `topk` takes the file's elements for this input, if they tie with its own."""
        outputs = self._session.run(given) if self._session else {}
        return _Following([torch.from_numpy(indices) for indices in outputs.values()])


class _Following(TorchFunctionMode):
    def __init__(self, choices: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._choices = choices

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return own
        scores, dim = args[0], args[2] if len(args) > 2 else (kwargs or {}).get("dim", -1)
        for indices in self._choices:
            if indices.shape == own.indices.shape and bool((indices < scores.shape[dim]).all()):
                values = scores.gather(dim, indices)
                if torch.allclose(values, own.values, rtol=0, atol=_ROUNDING):
                    return type(own)((values, indices))
        return own
