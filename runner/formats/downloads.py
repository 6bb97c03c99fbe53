"""Fetches the small public data sets through torchvision."""

import logging
import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from runner.errors import UserError

log = logging.getLogger(__name__)


def download_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vision-runner"


def download(kind: Any, home: Path, wanted: str) -> None:
    """Downloads the set of that torchvision class. `wanted` names the files that the user can supply instead."""
    log.info(f"{kind.__name__} is not in {home}; downloading it there.")
    try:
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".download.lock"):  # Ranks and parallel jobs arrive together.
            kind(str(home), download=True)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{kind.__name__} is not in {home} and could not be downloaded ({' '.join(str(error).split())}). "
            f"Set data.root to a folder that holds {wanted}."
        ) from error
