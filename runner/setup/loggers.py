"""Starts a run's loggers."""

import logging
from pathlib import Path
from typing import Any

from runner.config import targets
from runner.config.catalog import entry_of
from runner.config.schema import Config
from runner.config.secrets import redact
from runner.errors import UserError
from runner.loggers.interface import Loggers
from runner.status import Status

log = logging.getLogger(__name__)


def build_loggers(
    config: Config, run_dir: Path, labels: dict[str, Any], sweep_dir: Path | None, start_step: int
) -> Loggers:
    """Starts the loggers. A built-in one that fails is turned off with a warning, unless the error is the user's."""
    arguments = {"run_dir": run_dir, "run_name": config.name, "config": redact(config.settings) | labels}
    loggers = {}
    for name, node in config.node("logger").items():
        is_builtin = entry_of("logger", node) is not None
        more = {"sweep_dir": sweep_dir, "start_step": start_step} if is_builtin else {}
        try:
            loggers[name] = targets.build(node, f"logger.{name}", **arguments, **more)
        except Exception as error:
            if not is_builtin or isinstance(error, UserError):
                Loggers(loggers).close(Status.FAILED)
                raise
            log.warning(f"The {name} logger could not start and is off; metrics.jsonl has every row. ({error!r})")
    return Loggers(loggers)
