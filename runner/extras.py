"""Optional dependencies, and the message for one that is missing."""

import shlex
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType

from runner.errors import UserError


def is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ModuleNotFoundError, ValueError):
        return False


def ensure(module: str, extra: str, purpose: str) -> None:
    """Refuses, without importing anything heavy, if the extra that provides `module` is missing."""
    if not is_installed(module):
        command = shlex.join([sys.executable, "-m", "pip", "install", *_requirements(extra, module)])
        raise UserError(f"{purpose} needs the extra vision-runner[{extra}]. Install it with:\n  {command}")


def require(module: str, extra: str, purpose: str) -> ModuleType:
    ensure(module, extra, purpose)
    return import_module(module)


def _requirements(extra: str, module: str) -> list[str]:
    # The extra's own packages are named, because that works however the runner was installed.
    try:
        lines = metadata.requires("vision-runner") or []
    except metadata.PackageNotFoundError:
        lines = []
    found = [line.partition(";")[0].strip() for line in lines if f"'{extra}'" in line.replace('"', "'")]
    return found or [module.rpartition(".")[2].replace("_", "-")]
