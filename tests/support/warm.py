"""The fork server behind `Process` imports this, so that no child of it has to import what a run needs."""

import gc
import importlib

from runner.config.compose import Composer
from runner.storage.provenance import versions
from support import TINY

for name in (
    *("timm", "wandb.apis.public", "matplotlib.figure", "matplotlib.backends.backend_svg"),
    *("runner.cli.commands", "runner.cli.train", "runner.jobs.session", "runner.sweeping.sweep"),
    *("runner.reports.report", "runner.reports.workspace"),
):
    importlib.import_module(name)
# These fill caches: Hydra's plugins, grammar and merged files, and the libraries' versions.
for logger in ("none", "wandb"):
    Composer().compose([*TINY, f"logger={logger}"])
versions()
gc.freeze()
