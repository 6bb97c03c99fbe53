"""Turns a length in epochs into steps, so that arms whose epochs differ in length still train equally long."""

import logging
from functools import partial

from runner.config.schema import Config
from runner.sweeping.blocks import blocks_of
from runner.sweeping.plan import Plan

log = logging.getLogger(__name__)


def give_equal_steps(plan: Plan, invocation: str) -> None:
    """Sets trainer.max_steps, in each job that lacks it, to the steps of the longest arm that it competes with."""
    steps: dict[str, int] = {}
    for block in blocks_of(plan, plan.sections.across):
        by_images: dict[str | None, dict[str, int]] = {}
        for point in block:
            if point.config.trainer.max_steps is None:
                images, own = _images_and_steps(point.config, invocation)
                by_images.setdefault(images, {})[point.arm] = own
        for rivals in by_images.values():
            steps |= dict.fromkeys(rivals, longest := max(rivals.values()))
            if min(rivals.values()) < longest:
                log.info(f"Each arm takes as many steps as {max(rivals, key=rivals.__getitem__)}: {longest}.")
    plan.samples = [
        plan.changed(point, {"trainer.max_steps": steps[point.arm]}) if point.arm in steps else point
        for point in plan.samples
    ]


def _images_and_steps(config: Config, invocation: str) -> tuple[str | None, int]:
    """Returns the fingerprint of the job's validation images, and its number of steps."""
    from runner.jobs.job_data import read_data  # These import torch.
    from runner.setup.batches import build_order
    from runner.setup.resolve import resolve

    resolved = resolve(config, partial(read_data, invocation=invocation), threads=1)
    order = build_order(resolved.config, resolved.data.splits["train"])
    return resolved.data.fingerprints.get("val"), order.clock.total_steps
