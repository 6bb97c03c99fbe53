"""Finds the keys that do nothing in a run."""

import os
from collections.abc import Sequence

from runner.config.catalog.entry import Entry, IneffectiveKeys
from runner.config.schema import Config


def ineffective_keys(config: Config, entries: Sequence[Entry]) -> dict[str, str]:
    """Returns the keys that do nothing in this run, each with the words that complete "KEY has no effect ..."."""
    trainer, scheduler = config.trainer, config.scheduler
    alone = trainer.processes == 1 and "WORLD_SIZE" not in os.environ
    one_size = not any(entry.group == "data" and entry.labels == "objects" for entry in entries)
    augmenting = "data.flip data.crop_padding data.min_crop_area data.scale_range"
    warmups = "scheduler.warmup_epochs scheduler.warmup_fraction"
    cases: IneffectiveKeys = [
        (trainer.max_steps is not None, "trainer.epochs", "while trainer.max_steps is set"),
        (trainer.clip.mode == "none", "trainer.clip.threshold trainer.clip.p", "with trainer.clip.mode=none"),
        (trainer.clip.mode == "value", "trainer.clip.p", "with trainer.clip.mode=value"),
        (trainer.amp != "fp16", "trainer.initial_loss_scale", "without trainer.amp=fp16"),
        (trainer.sync_bn and alone, "trainer.sync_bn", "in a single process"),
        (trainer.device in ("cpu", "mps"), "trainer.tf32 trainer.cudnn_benchmark", "without CUDA"),
        (scheduler.warmup_steps is not None, warmups, "while scheduler.warmup_steps is set"),
        (scheduler.warmup_epochs is not None, "scheduler.warmup_fraction", "while scheduler.warmup_epochs is set"),
        (config.sampler.group_by_aspect and one_size, "sampler.group_by_aspect", "on images of one size"),
        (config.node("data").get("folds"), "data.val_fraction", "with data.folds"),
        (not trainer.probe, "trainer.feature_cache_mb", "without trainer.probe"),
        (config.data.augment == "none", augmenting, "with data.augment=none"),
        *(case for entry in entries for case in entry.ineffective(config.settings)),
    ]
    return {key: why for applies, keys, why in cases if applies for key in keys.split()}
