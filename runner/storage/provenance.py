"""Finds out which code and libraries make a run."""

import hashlib
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from runner.storage.records import Git
from runner.version import VERSION

_LIBRARIES = "torch torchvision timm transformers numpy pillow hydra-core wandb pycocotools hotcoco"
# A repository's own config could name a file-system monitor, which git would run.
_GIT_STATUS = "git -c core.fsmonitor=false --no-optional-locks status --porcelain=v2 --branch -uno"


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "vision-runner": VERSION}
    for name in _LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


@cache
def runner_digest() -> str:
    """Returns a digest of the runner's own source."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def git_state() -> Git | None:
    """Describes the working directory. Remotes are left out, because their addresses can hold credentials."""
    try:
        done = subprocess.run(
            _GIT_STATUS.split(), capture_output=True, text=True, errors="replace", timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.splitlines()
    header = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    return Git(header.get("branch.oid"), header.get("branch.head"), dirty=len(lines) > len(header))
