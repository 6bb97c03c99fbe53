"""A quick, bounded look at a folder, from which each reader tells whether the data is its own."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from runner.data.listing import entries, is_litter
from runner.data.splits import SPLIT_NAMES, split_named_in

_DEPTH = 5
_FOLDERS = 300
_ENTRIES = 3000  # of one folder
_OF_A_KIND = 5  # files with one suffix, of one folder


class Survey:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._files = [root] if root.is_file() else list(_sample(root))

    def files(self, *suffixes: str) -> list[Path]:
        """Some of those with these suffixes, the shallowest first."""
        return [file for file in self._files if file.name.lower().endswith(suffixes)]


def _sample(root: Path) -> Iterator[Path]:
    waiting = [root]
    for folder in itertools.islice(waiting, _FOLDERS):
        seen: dict[str, int] = {}
        try:
            with os.scandir(folder) as listing:
                found = sorted(itertools.islice(listing, _ENTRIES), key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in (entry for entry in found if not is_litter(entry.name)):
            path = Path(entry.path)
            if not entry.is_dir():
                seen[path.suffix] = seen.get(path.suffix, 0) + 1
                yield from [path] * (seen[path.suffix] <= _OF_A_KIND or path.stem.lower() in SPLIT_NAMES)
            elif len(path.relative_to(root).parts) < _DEPTH and not (path / "summary.json").exists():
                waiting.append(path)


def start_of(file: Path, size: int = 2**14) -> bytes:
    """Without NULs, so that ASCII words show in UTF-16 too."""
    try:
        with file.open("rb") as stream:
            return stream.read(size).replace(b"\0", b"")
    except OSError:
        return b""


def split_of(relative: str | Path) -> str | None:
    """From the nearest of a file's folders that names one."""
    return next(filter(None, map(split_named_in, Path(relative).parts[-2::-1])), None)


def unwrapped(folder: Path) -> Path:
    """Unpacking an archive often leaves one folder inside another."""
    while folder.is_dir() and len(inner := entries(folder)) == 1 and inner[0].is_dir(follow_symlinks=False):
        if split_named_in(inner[0].name) and "_" not in inner[0].name:
            break
        folder = Path(inner[0].path)
    return folder
