"""Makes this process one of a job's ranks."""

import os
from datetime import timedelta

from runner.config.schema import Config
from runner.machine import exit_with_parent
from runner.training import hardware
from runner.training.world import World, join_world


def joined_world(config: Config, slot: int) -> World:
    """`slot` numbers the job among those that share the machine's GPUs."""
    exit_with_parent()
    local_rank, local_size = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = hardware.choose_device(config.trainer.device, slot * local_size + local_rank)
    world = join_world(device.type == "cuda", timedelta(minutes=config.trainer.timeout_minutes))
    hardware.require_a_gpu_each(world, device)
    return world
