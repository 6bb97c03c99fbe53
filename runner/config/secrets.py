"""Keeps credentials out of everything that a run writes or uploads."""

import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_KEY = re.compile(
    r"(^|[._-])(api_?key|access_?key|secret(_?key)?|token|password|passwd|credentials?|authorization)$",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_URL_SECRET = re.compile(r"([?&][\w-]*(?:token|key|signature|sig|password|credential)=)[^&\s'\"]+", re.IGNORECASE)


def redact(value: Any, key: str = "") -> Any:
    """A copy without the values of keys such as `api_key` or `hf_token`, or logins inside URLs."""
    if isinstance(value, dict):
        return {name: redact(inner, str(name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [redact(inner, key) for inner in value]
    if not isinstance(value, str):
        return value
    if _SECRET_KEY.search(key):
        return HIDDEN
    return _URL_SECRET.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, value))


def redact_argument(argument: str) -> str:
    key, equals, value = argument.partition("=")
    inner_keys = re.findall(r"([\w.-]+)\s*:", value) if value.startswith("{") else []
    if any(_SECRET_KEY.search(inner) for inner in inner_keys):
        return f"{key}={HIDDEN}"
    return f"{key}={redact(value, key.lstrip('+'))}" if equals else argument
