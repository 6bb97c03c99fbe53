"""The version of what the runner writes."""

from pathlib import Path

from runner.errors import UserError

FORMAT_VERSION = 1


def check_format(version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by vision-runner: it has no format version.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, from a newer vision-runner. This one reads up to format "
            f"{FORMAT_VERSION}: upgrade it."
        )
