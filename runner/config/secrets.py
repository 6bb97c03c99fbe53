"""Keeps credentials out of everything that a run writes or uploads."""

import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_KEY = re.compile(
    r"(^|[._-])((api|access|secret|private|wandb|auth|account|subscription|licen[cs]e)[_-]?key|secrets?|token|"
    r"pass(word|wd|phrase)|pwd|credentials?|auth(orization)?|cookie|connection_string)$"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_URL_SECRET = re.compile(r"([?&][\w-]*(?:token|key|signature|sig|password|credential)=)[^&\s'\"]+", re.IGNORECASE)


def _is_secret(key: str) -> bool:
    return bool(_SECRET_KEY.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()))


def redact(value: Any, key: str = "", secret: bool = False) -> Any:
    """A copy without what lies under keys such as `api_key` or `hf_token`, or logins inside URLs."""
    # A model's cls_token or reg_token is a number or a module, and a real token is text.
    secret = secret or (_is_secret(key) and (isinstance(value, str | list) or not key.lower().endswith("token")))
    if isinstance(value, dict):
        return {name: redact(inner, str(name), secret and name != "_target_") for name, inner in value.items()}
    if isinstance(value, list):
        return [redact(inner, key, secret) for inner in value]
    if secret and value is not None and not isinstance(value, bool):
        return HIDDEN
    if not isinstance(value, str):
        return value
    return _URL_SECRET.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, value))


def redact_argument(argument: str) -> str:
    key, equals, value = argument.partition("=")
    if not equals:
        return argument
    inner_keys = re.findall(r"([\w.-]+)\s*:", value) if value.startswith(("{", "[")) else []
    *parents, last = key.lstrip("+-").split(".")
    plain = last.lower().endswith("token") and re.fullmatch(r"[\d.]{1,6}", value)
    if value.lower() in ("true", "false", "null") or plain:
        return argument
    secret = any(map(_is_secret, [*inner_keys, last])) or any(
        _is_secret(parent) and not parent.lower().endswith("token") for parent in parents
    )
    return f"{key}={HIDDEN if secret else redact(value)}"
