"""TRANSITION"""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Rule = Callable[[Any], Any]

_PRECISIONS = {
    "fp32": ("fp32", "off", "no", "none", "false", "32", "float32", "32-true"),
    "bf16": ("bf16", "bfloat16", "bf16-mixed"),
    "fp16": ("fp16", "float16", "16-mixed"),
}


def anything(value: Any) -> Any:
    """For an argument that the component itself checks."""
    return value


def _unquoted(value: Any) -> Any:
    """A number in quotes, or from an environment variable, arrives as text."""
    if not isinstance(value, str):
        return value
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return value


def number(low: float = 0, high: float = math.inf, ends: str = "[)") -> Rule:
    """`ends` says which bounds are included, in interval notation."""
    wanted = f"a number {'of at least' if ends[0] == '[' else 'above'} {low:g}"
    if high != math.inf:
        wanted += f" and {'at most' if ends[1] == ']' else 'below'} {high:g}"

    def rule(value: Any) -> float:
        value = _unquoted(value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(wanted)
        above = value >= low if ends[0] == "[" else value > low
        if not above or not (value <= high if ends[1] == "]" else value < high):
            raise ValueError(wanted)
        return float(value)

    return rule


def whole(low: int = 1) -> Rule:
    def rule(value: Any) -> int:
        value = _unquoted(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # 1e4 is a natural way to type a step count
        if isinstance(value, bool) or not isinstance(value, int) or value < low:
            raise ValueError(f"a whole number of at least {low}")
        return value

    return rule


def one_of(*options: Any) -> Rule:
    def rule(value: Any) -> Any:
        # YAML reads `off` and `no` as False, while the command line leaves them strings.
        word = str(value).lower()
        if "none" in options and word in ("false", "off", "no"):
            return "none"
        for option in options:
            if word == str(option):
                return option
        raise ValueError(f"one of {', '.join(map(str, options))}")

    return rule


def optional(inner: Rule) -> Rule:
    def rule(value: Any) -> Any:
        try:
            return None if value is None else inner(value)
        except ValueError as error:
            raise ValueError(f"{error}, or null") from None

    return rule


def or_auto(inner: Rule) -> Rule:
    def rule(value: Any) -> Any:
        try:
            return "auto" if str(value).lower() == "auto" else inner(value)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return rule


def list_of(inner: Rule, least: int = 0, most: float = math.inf) -> Rule:
    def rule(value: Any) -> list[Any]:
        items = value if isinstance(value, list) else [value]
        size = f" of {least}" if least == most else f" of at least {least}" if least else ""
        try:
            checked = [inner(item) for item in items]
        except ValueError as error:
            raise ValueError(f"a list{size}, each item {error}") from None
        if not least <= len(items) <= most:
            raise ValueError(f"a list{size}")
        return checked

    return rule


def one_or_list_of(inner: Rule) -> Rule:
    return lambda value: list_of(inner)(value) if isinstance(value, list) else inner(value)


def boolean(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def text(value: Any) -> str:
    if isinstance(value, dict | list) or value is None or not str(value).strip():
        raise ValueError("some text")
    return str(value)


def mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a mapping, such as {key: value}")
    return value


def path(value: Any) -> str:
    """Absolute, so that the saved config works from any folder."""
    typed = os.path.expanduser(text(value))
    forward = os.path.expanduser(typed.replace("\\", "/"))
    return os.path.abspath(forward if not os.path.exists(typed) and os.path.exists(forward) else typed)


def precision(value: Any) -> str:
    for name, spellings in _PRECISIONS.items():
        if str(value).lower() in spellings:
            return name
    raise ValueError("one of fp32, bf16, fp16")


def device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(value).lower()):
        raise ValueError("one of auto, cpu, cuda, cuda:N, mps")
    return str(value).lower()


def pretrained(value: Any) -> bool | str:
    if value is None or str(value).lower() in ("true", "false", "yes", "no", "none"):
        return str(value).lower() in ("true", "yes")
    is_file = text(value).endswith((".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".npz")) or os.path.isfile(
        path(value)
    )
    return path(value) if is_file else text(value)


def name_or_folder(value: Any) -> str:
    return path(value) if os.path.isdir(path(value)) else text(value)


def transform(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not isinstance(value.get("_target_"), str):
        raise ValueError("a mapping such as {_target_: torchvision.transforms.v2.ColorJitter, brightness: 0.4}")
    return value


def class_weights(value: Any) -> str | dict[str, float]:
    if str(value).lower() == "balanced":
        return "balanced"
    try:
        return factors(value)
    except ValueError:
        raise ValueError("balanced, or a mapping of class names to weights, such as {rare: 5}") from None


def count_or_fraction(value: Any) -> float:
    try:
        return whole()(value) if isinstance(value, int) or value > 1 else number(0, 1, "(]")(value)
    except (ValueError, TypeError):
        raise ValueError("a count of images, or a fraction between 0 and 1") from None


def factors(value: Any) -> dict[str, float]:
    # `param_groups.lr_factors.backbone.body=0.1` arrives nested, and means the pattern backbone.body.
    flat = {}
    for key, inner in mapping(value).items():
        if isinstance(inner, dict):
            flat.update({f"{key}.{name}": factor for name, factor in factors(inner).items()})
        else:
            try:
                flat[str(key)] = number()(inner)
            except ValueError:
                raise ValueError("a mapping of name patterns to factors, such as {fc: 10}") from None
    return flat


def metric(value: Any) -> str:
    name = text(value)
    if name.startswith(("train/", "test/", "perf/", "lr/")):
        raise ValueError("a validation metric, such as val/loss")
    return name if name.startswith(("val/", "val_ema/")) else f"val/{name}"


def matching(pattern: str, wanted: str) -> Rule:
    def rule(value: Any) -> str:
        if not re.fullmatch(pattern, text(value)):
            raise ValueError(wanted)
        return str(value)

    return rule


positive = number(ends="()")
share = number(0, 1, "(]")
