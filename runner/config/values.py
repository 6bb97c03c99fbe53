"""The types of the keys' values. Each takes a value as people type it, and gives its one plain form."""

import os
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, WrapValidator

from runner.config.class_map import as_text, class_map
from runner.config.tree import flatten

T = TypeVar("T")

_PRECISIONS = {
    "fp32": ("off", "no", "none", "false", "32", "float32", "32-true"),
    "bf16": ("bfloat16", "bf16-mixed"),
    "fp16": ("float16", "16-mixed"),
}
_WEIGHT_FILES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".npz")


def described(wanted: str) -> WrapValidator:
    """Gives a type one message, where pydantic would list what is wrong with each of its alternatives."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be {wanted}") from None

    return WrapValidator(validate)


def absolute(path: str) -> str:
    """Returns the absolute path, so that a saved config works from any folder. Backslashes may separate its parts."""
    typed = os.path.expanduser(path)
    forward = os.path.expanduser(typed.replace("\\", "/"))
    return os.path.abspath(forward if not os.path.exists(typed) and os.path.exists(forward) else typed)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str):  # A number in quotes, or from an environment variable, arrives as text.
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return value


def _word(value: Any) -> str:
    # YAML reads `off` and `no` as False, while the command line leaves them strings.
    word = str(value).lower()
    return "none" if word in ("false", "off", "no") else word


def _text(value: Any) -> str:
    if isinstance(value, dict | list) or value is None or not str(value).strip():
        raise ValueError("should be some text")
    return str(value)


def _precision(value: Any) -> str:
    word = str(value).lower()
    return next((name for name, spellings in _PRECISIONS.items() if word in spellings), word)


def _pretrained(value: Any) -> bool | str:
    if str(value).lower() in ("true", "false", "yes", "no", "none"):
        return str(value).lower() in ("true", "yes")
    file = absolute(_text(value))
    return file if file.endswith(_WEIGHT_FILES) or os.path.isfile(file) else str(value)


def _metric(name: str) -> str:
    if name.startswith(("train/", "test/", "perf/", "lr/")):
        raise ValueError("should be a validation metric, such as val/loss")
    return name if name.startswith(("val/", "val_ema/")) else f"val/{name}"


def _count_or_fraction(value: float) -> float:
    is_count = isinstance(value, int) or value > 1
    if not value > 0 or (is_count and value % 1):
        raise ValueError
    return int(value) if is_count else value


def _with_target(node: Any) -> Any:
    if not (isinstance(node, dict) and isinstance(node.get("_target_"), str)):
        raise ValueError("should be a mapping such as {_target_: torchvision.transforms.v2.ColorJitter, hue: 0.1}")
    return node


def matching(pattern: str, wanted: str) -> AfterValidator:
    def validate(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"should be {wanted}")
        return text

    return AfterValidator(validate)


Numeric = Annotated[T, BeforeValidator(_number)]
Word = Annotated[T, BeforeValidator(_word)]  # For a Literal of lower-case words, typed in any case.
ListOf = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
Pair = Annotated[list[T], Field(min_length=2, max_length=2)]

Whole = Numeric[Annotated[int, Field(ge=0)]]
Count = Numeric[Annotated[int, Field(ge=1)]]
Several = Numeric[Annotated[int, Field(ge=2)]]
Number = Numeric[Annotated[float, Field(ge=0, allow_inf_nan=False)]]
Positive = Numeric[Annotated[float, Field(gt=0, allow_inf_nan=False)]]
Fraction = Numeric[Annotated[float, Field(gt=0, le=1)]]
ZeroToOne = Numeric[Annotated[float, Field(ge=0, le=1)]]
BelowOne = Numeric[Annotated[float, Field(ge=0, lt=1)]]
OpenFraction = Numeric[Annotated[float, Field(gt=0, lt=1)]]
CountOrFraction = Annotated[
    Numeric[int | float],
    AfterValidator(_count_or_fraction),
    described("a count of images, or a fraction between 0 and 1"),
]

Auto = Word[Literal["auto"]]
Text = Annotated[str, BeforeValidator(_text)]
AbsolutePath = Annotated[Text, AfterValidator(absolute)]
NameOrFolder = Annotated[Text, AfterValidator(lambda name: absolute(name) if os.path.isdir(absolute(name)) else name)]
Precision = Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(_precision)]
Device = Annotated[Word[str], matching(r"auto|cpu|mps|cuda(:\d+)?", "auto, cpu, cuda, cuda:N or mps")]
Pretrained = Annotated[bool | str, BeforeValidator(_pretrained)]
Metric = Annotated[Text, AfterValidator(_metric)]
Transform = Annotated[dict[str, Any], BeforeValidator(_with_target)]
ClassNames = Annotated[str | None, BeforeValidator(lambda value: as_text(class_map(value)))]
# `param_groups.lr_factors.backbone.body=0.1` arrives nested, and means the pattern backbone.body.
Factors = Annotated[
    dict[str, Number],
    BeforeValidator(lambda value: flatten(value) if isinstance(value, dict) else value),
    described("a mapping of names to factors, such as {fc: 10}"),
]
