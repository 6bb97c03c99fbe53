"""The command `fork`."""

import argparse
from typing import Any

from runner.sweeping.branches import start_fork


def fork(args: argparse.Namespace) -> tuple[int, Any]:
    config_dirs = [args.config_dir] if args.config_dir else []
    return start_fork(args.directory, args.at, args.overrides, args.trust, config_dirs).exit_code, None
