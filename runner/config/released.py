"""TRANSITION"""

from typing import Any

from runner.config.validate import validate

SIDE_BY_SIDE = "side by side"
NEW_DEFAULTS = [SIDE_BY_SIDE]


def validate_as_made(raw: Any, typed: Any, new_defaults: Any) -> Any:
    return validate(raw, typed)
