"""Reads a job's data. The jobs of one invocation of a sweep share what they read."""

import logging
import os

from runner.config.changes import DATA_PATHS
from runner.config.schema import Config
from runner.config.tree import get
from runner.data.assembly import Data
from runner.errors import UserError
from runner.setup.data import data_identity, load_data
from runner.storage.directory import RunDirectory
from runner.storage.ingredients import Fingerprints
from runner.storage.records import DataDescription

log = logging.getLogger(__name__)

_last_read: dict[str, Data] = {}
_fingerprints: dict[str, Fingerprints | None] = {}


def read_data(config: Config, invocation: str | None) -> Data:
    if invocation is None or not (config.entries.data.is_builtin and config.entries.data.shareable):
        return load_data(config)
    key = invocation + data_identity(config)
    if key not in _last_read:
        _last_read.clear()
        _last_read[key] = load_data(config)
    return _last_read[key]


def fingerprints_of(data: Data) -> Fingerprints:
    return Fingerprints(data.fingerprints, data.content_digests())


def todays_fingerprints(config: Config, invocation: str | None, run: RunDirectory) -> Fingerprints | None:
    """Returns None if the data is out of reach. A result can then be shown, since nothing can be trained beside it."""
    if invocation is None:
        return _read_fingerprints(config, None, run.meta().data)
    key = invocation + data_identity(config)
    if key not in _fingerprints:
        _fingerprints[key] = _read_fingerprints(config, invocation, None)
    return _fingerprints[key]


def _read_fingerprints(config: Config, invocation: str | None, recorded: DataDescription | None) -> Fingerprints | None:
    try:
        return fingerprints_of(read_data(config, invocation).as_fingerprinted(recorded))
    except (UserError, FileNotFoundError) as error:
        places = [place for key in DATA_PATHS if (place := get(config.settings, key))]
        if places and all(map(os.path.exists, places)):
            raise
        log.warning(f"The data could not be compared with what was trained on: {error}")
        return None
