"""The fork server behind `Process` imports this, so that no child of it has to import what a run needs."""

import gc

import hydra.core.plugins
import matplotlib.backends.backend_svg
import matplotlib.figure  # noqa: F401
import timm  # noqa: F401
import wandb  # noqa: F401

import runner.cli.commands
import runner.cli.train
import runner.jobs.session
import runner.sweeping.sweep  # noqa: F401
import support  # noqa: F401

hydra.core.plugins.Plugins.instance()
gc.freeze()
