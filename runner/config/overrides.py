"""Turns overrides as people type them into overrides that Hydra's grammar reads the same way."""

import ast
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from runner.config.builtin import OPEN_MAPPINGS, known_keys
from runner.config.catalog import keys_with
from runner.config.class_map import alternatives
from runner.config.keys import Spelling
from runner.config.sweep_sections import SWEEP_KEYS
from runner.config.tree import flatten, under
from runner.config.values import absolute
from runner.errors import UserError

INPUT_PATHS = keys_with(Spelling.INPUT_PATH)
OUTPUT_PATHS = (*keys_with(Spelling.OUTPUT_PATH), "hydra.run.dir", "hydra.sweep.dir")
_TEXT, _FREE_TEXT, _MAPPINGS = map(keys_with, (Spelling.TEXT, Spelling.FREE_TEXT, Spelling.MAPPING))


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def without_dashes(argument: str) -> list[str]:
    """Returns `--key=value`, as `wandb agent` passes it, as overrides. Hydra's own flags are left alone."""
    key, equals, value = argument.removeprefix("--").partition("=")
    sections = {name.partition(".")[0] for name in known_keys()} | {"experiment", "sweeps", *SWEEP_KEYS}
    if not (argument.startswith("--") and equals and key.partition(".")[0].lstrip("+") in sections):
        return [argument]
    with suppress(ValueError, SyntaxError):
        if isinstance(nested := ast.literal_eval(value), dict) and nested:
            return [line for name, inner in nested.items() for line in without_dashes(f"--{key}.{name}={inner}")]
    return [f"{key}={'null' if value == 'None' else value}"]


def prepare(overrides: Sequence[str], sweeping: bool) -> list[str]:
    """Quotes paths and names, and lets a known key be set whichever group option is chosen."""
    for override in overrides:
        if not isinstance(override, str):
            lines = [f"{k}={v}" for k, v in flatten(override).items()] if isinstance(override, dict) else ["seed=1"]
            raise UserError(
                f"Each override is a string of its own, not a {type(override).__name__}. Write them as in "
                f"({', '.join(map(repr, lines))}), or unpack a list with *."
            )
    return [_prepare(override, sweeping) for override in overrides]


def _prepare(override: str, sweeping: bool) -> str:
    if override.startswith("~"):
        return override
    left, equals, value = override.partition("=")
    key = key_of(left)
    if not equals or not key:
        raise UserError(
            f"Cannot read the argument {override!r}. Write settings as key=value with no spaces around "
            "the =, and put a value that contains spaces in quotes."
        )
    if key == "optimizer":
        value = value.replace("+amsgrad", "_amsgrad")
    if key in ("experiment", "sweeps"):
        left = key  # Other Hydra projects teach +experiment=NAME.
    elif key in known_keys() or under(key, *OPEN_MAPPINGS, "tune.space"):
        left = f"++{key}"  # Validation then says which options have the key. Hydra would suggest adding it.

    if key in _FREE_TEXT and value != "null":
        text = value[1:-1] if re.fullmatch(r"'[^']*'|\"[^\"]*\"", value) else value
        value = quoted(re.sub(r"(\\*)\$\{", r"\1\1\\${", text))
    elif key in _MAPPINGS and value.removeprefix("null,").startswith("{"):
        value = ",".join(part if part == "null" else quoted(part) for part in alternatives(value))
    elif key in (*INPUT_PATHS, *OUTPUT_PATHS, *_TEXT) and not re.fullmatch(r"'.*'|\".*\"|choice\(.*\)", value):
        is_list = sweeping and key not in OUTPUT_PATHS and not os.path.exists(os.path.expanduser(value))
        keywords = ("null", "true", "false") if key == "model.pretrained" else ("null",)
        parts = value.split(",") if is_list else [value]
        value = ",".join(part if part.lower() in keywords else quoted(_anchored(key, part)) for part in parts)
    elif not _parses(f"{left}={value}"):
        if value[:1] in ("[", "{", "'", '"') or re.match(r"(range|choice|interval|tag|glob)\(", value):
            raise UserError(
                f"Cannot read the value in {override!r}. Close every bracket and quote, and quote list "
                "items that hold punctuation, as in \"key=['a(1)',b]\"."
            )
        value = quoted(value)
    return f"{left}={value}"


def _anchored(key: str, text: str) -> str:
    """Returns an input's absolute path, so that a sweep's saved command means the same from any folder."""
    is_path = key in INPUT_PATHS or (key == "model.pretrained" and os.path.isfile(os.path.expanduser(text)))
    return absolute(text) if is_path and text.strip() and "${" not in text else text


@lru_cache(maxsize=4096)
def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return False
    return True
