"""Keeps a copy of each of the user's config files that a sweep uses in its folder, and reads the copies back."""

import logging
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from runner.config.compose import Composer
from runner.config.copies import without_secrets
from runner.config.source import ConfigFile, ConfigFiles
from runner.errors import UserError, some
from runner.storage.files import write_atomically

log = logging.getLogger(__name__)

FOLDER = "config_files"


def read_ahead(composer: Composer) -> None:
    """Reads every option that an interpolation in a defaults list may choose, since only a later job may ask for it."""
    done: set[str] = set()
    while names := composer.files.own.keys() - done:
        done |= names
        for group in {group for name in names for group in _open_groups(name, composer.files.own[name])}:
            for option in composer.hydra.config_loader.get_group_options(group):
                with suppress(UserError):  # A job that chooses a broken file says so.
                    composer.file(f"{group}/{option}")


def _open_groups(name: str, file: ConfigFile) -> Iterator[str]:
    for entry in file.content.get("defaults", []):
        if not isinstance(entry, dict):
            continue
        for key, option in entry.items():
            if "${" in str(option):
                group = key.split()[-1].partition("@")[0]
                yield posixpath.join(posixpath.dirname(name), group).lstrip("/")


def write_copies(sweep: Path, files: ConfigFiles) -> None:
    for name, file in without_secrets(files.own).items():
        path = _path_of(sweep, name)
        with suppress(UserError):  # There is no copy yet, or a damaged one.
            if ConfigFile.at(path).text == file.text:
                continue
            log.info(f"{name}.yaml has changed since the sweep saved it, so today's file replaces the copy.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, file.text.encode())


def read_copies(sweep: Path, names: Mapping[str, bool]) -> ConfigFiles | None:
    """Returns the files that the sweep has read, or None unless its folder holds a copy of each of the user's."""
    paths = {name: _path_of(sweep, name) for name, is_own in names.items() if is_own}
    if not names or not all(path.is_file() for path in paths.values()):
        return None
    return ConfigFiles({name: ConfigFile.at(path) for name, path in paths.items()}, names.keys() - paths.keys())


def with_originals(copies: dict[str, ConfigFile], sweep: Path, config_dirs: Sequence[str]) -> dict[str, ConfigFile]:
    """Returns the copies, or where it is unchanged the original in `config_dirs`, which still has its credentials."""
    finder, originals = Composer(config_dirs), {}
    for name in copies:
        with suppress(UserError):
            if (original := finder.file(name)) and name in finder.files.own:
                originals[name] = original
    edited = [name for name, file in without_secrets(copies | originals).items() if file.text != copies[name].text]
    if copies:
        ignored = f" Later edits of {some([f'{name}.yaml' for name in edited])} are not used." if edited else ""
        log.info(f"The sweep's own config files are taken as it saved them, in {sweep / FOLDER}.{ignored}")
    return copies | {name: file for name, file in originals.items() if name not in edited}


def _path_of(sweep: Path, name: str) -> Path:
    """A name may lead out of its config folder, and a stranger's sweep may hold links. Neither leaves this folder."""
    path = sweep.resolve() / FOLDER / (re.sub(r"^/|\.\.|[^\w/.+ -]", "_", name) + ".yaml")
    if path.resolve() != path:
        raise UserError(f"{path} is reached through a link, so it is not the sweep's own. Put the file itself there.")
    return path
