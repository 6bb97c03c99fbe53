"""Which code and libraries made a run."""

import hashlib
import platform
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from runner.version import VERSION

_PACKAGE = Path(__file__).parents[1]


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "vision-runner": VERSION}
    for name in (
        "torch",
        "torchvision",
        "timm",
        "transformers",
        "numpy",
        "pillow",
        "hydra-core",
        "wandb",
        "pycocotools",
        "hotcoco",
    ):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def code_fingerprint(targets: Iterable[str]) -> str:
    """A hash of the runner's source and of the imported modules that hold the user's own targets."""
    digest = hashlib.sha256(_package_digest())
    for target in sorted(set(targets)):
        parts = target.split(".")
        modules = (sys.modules.get(".".join(parts[:end])) for end in range(len(parts), 0, -1))
        file = next((getattr(module, "__file__", None) for module in modules if module), None)
        if file and parts[0] not in ("runner", "torch"):
            with suppress(OSError):
                digest.update(Path(file).read_bytes())
    return digest.hexdigest()[:16]


@cache
def _package_digest() -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))).digest()


def git_state() -> dict[str, Any] | None:
    """Of the working directory. Remotes are left out: their addresses can hold credentials."""
    # A repository's own config could name a file-system monitor, which git would run.
    command = [
        "git",
        "-c",
        "core.fsmonitor=false",
        "--no-optional-locks",
        "status",
        "--porcelain=v2",
        "--branch",
        "-uno",
    ]
    try:
        lines = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=10, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    header = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    return {
        "commit": header.get("branch.oid"),
        "branch": header.get("branch.head"),
        "dirty": len(lines) > len(header),
    }
