"""Keeps credentials out of everything that a run writes or uploads."""

import os
import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "<hidden>"
_SECRET_KEY = re.compile(
    r"(^|[._-])((api|access|secret|private|wandb|auth|account|subscription|licen[cs]e)[_-]?key|secrets?|token|"
    r"pass(word|wd|phrase)|pwd|credentials?|auth(orization)?|cookie|connection_string)$"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_SECRET = re.compile(r"([?&][\w-]*(?:token|key|signature|sig|password|credential)=)[^&\s'\"]+", re.IGNORECASE)

# Each shape has a prefix of its own, so that no commit hash, checksum or model name has it.
_TOKEN_SHAPES = (
    r"(?:hf|hf_oauth|api_org)_[A-Za-z0-9]{30,}",  # Hugging Face
    r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w.-]{20,}",  # GitHub and GitLab
    r"wandb_v1_[\w-]{30,}|local-[0-9a-f]{40}",  # W&B
    r"(?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9])(?:[\s:,/]+[A-Za-z0-9+/]{40}(?![\w+/]))?",  # AWS, and a secret beside it
    r"sk-(?:proj|svcacct|admin|ant|or)-[\w-]{20,}|sk-[A-Za-z0-9]{20,}",  # OpenAI and those that follow it
    r"(?:xox[a-z]|xapp)-\d[\w-]{10,}|(?<=hooks\.slack\.com/services/)[\w/]+",  # Slack
    r"AIza[\w-]{35}|ya29\.[\w.-]{20,}",  # Google
    r"[sr]k_(?:live|test)_[A-Za-z0-9]{20,}",  # Stripe
    r"pypi-Ag[\w-]{40,}|npm_[A-Za-z0-9]{36}|dapi[0-9a-f]{32}|KGAT_[A-Za-z0-9]{30,}",  # PyPI, npm, Databricks and Kaggle
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",  # a JSON web token
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
)
_TOKEN = re.compile(rf"(?<![A-Za-z0-9])(?:{'|'.join(_TOKEN_SHAPES)})")
# Some of W&B's keys look like commit hashes, and AWS's secrets like any text. The words before them, or the
# variable that holds them, give them away.
_LABELLED = re.compile(
    r"((?:(?:api|access|account|wandb)[ _-]?key|token|secret|password)['\"]?\s*[=:]\s*['\"]?|bearer\s+|wandb login\s+)"
    r"(?=\S*\d)[\w+/.~-]{20,}=*",
    re.IGNORECASE,
)
_VARIABLES = ("WANDB_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "KAGGLE_KEY")
_SHORTEST = 20  # A shorter value of such a variable is a placeholder, which may be part of any word.


def _is_secret(key: str) -> bool:
    return bool(_SECRET_KEY.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()))


def redact(value: Any, key: str = "", secret: bool = False, known: Sequence[str | None] = ()) -> Any:
    """Returns a copy without what lies under keys such as `api_key`, and without credentials inside any text.

    `known` lists further credentials, which need have no telling shape.
    """
    # A model's cls_token or reg_token is a number or a module, and a real token is text.
    secret = secret or (_is_secret(key) and (isinstance(value, str | list) or not key.lower().endswith("token")))
    if isinstance(value, dict):
        return {name: redact(inner, str(name), secret and name != "_target_", known) for name, inner in value.items()}
    if isinstance(value, list):
        return [redact(inner, key, secret, known) for inner in value]
    if secret and value is not None and not isinstance(value, bool):
        return HIDDEN
    if not isinstance(value, str):
        return value
    for credential in (*known, *map(os.environ.get, _VARIABLES)):
        if credential and len(credential) >= _SHORTEST:
            value = value.replace(credential, HIDDEN)
    value = _URL_SECRET.sub(rf"\1{HIDDEN}", _URL_LOGIN.sub(HIDDEN, value))
    return _LABELLED.sub(rf"\1{HIDDEN}", _TOKEN.sub(HIDDEN, value))


def redact_argument(argument: str) -> str:
    key, equals, value = argument.partition("=")
    if not equals:
        return redact(argument)
    inner_keys = re.findall(r"([\w.-]+)\s*:", value) if value.startswith(("{", "[")) else []
    *parents, last = key.lstrip("+-").split(".")
    plain = last.lower().endswith("token") and re.fullmatch(r"[\d.]{1,6}", value)
    if value.lower() in ("true", "false", "null") or plain:
        return argument
    secret = any(map(_is_secret, [*inner_keys, last])) or any(
        _is_secret(parent) and not parent.lower().endswith("token") for parent in parents
    )
    if secret:
        return f"{key}={HIDDEN}"
    if value.startswith("["):  # Hydra reads the mark only between quotes, and a list of tags is read again.
        return f"{key}=" + re.sub(rf"(?<=[\[,])([^][,'\"]*{HIDDEN}[^][,'\"]*)(?=[],])", r"'\1'", redact(value))
    return f"{key}={redact(value)}"


def is_label(key: str) -> bool:
    """Returns whether the key only describes a run, which then works as well with a part of the value hidden."""
    return bool(re.fullmatch(r"notes|name|logger\.wandb\.(name|group|job_type|tags|project|entity)", key))
