"""Settles `trainer.accumulate=auto` by rehearsing ever smaller micro-batches, and advises a run that lacks memory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from runner.config.schema import Config
from runner.config.trainer_keys import even_splits
from runner.errors import EvaluationTooLarge, RunError, allocator_said, is_out_of_memory
from runner.machine import free_mb, memory_limit
from runner.setup.rehearsal import Rehearsal
from runner.setup.resolve import Resolved
from runner.training import hardware
from runner.training.hardware import Placement

log = logging.getLogger(__name__)

KEY = "trainer.accumulate"
_GPU_FRACTION = 0.9  # The rest is left for fragmentation, NCCL's buffers and a batch that is larger still.
_CPU_FRACTION = 0.7  # The image cache may take a quarter.
_NEEDS_LESS = "trainer.amp=bf16, a smaller data.image_size or model, or no trainer.ema_decay or watchers"


def rehearsed(resolved: Resolved, place: Placement, split_further: bool = False) -> Resolved:
    """Returns the run with its number of micro-batches settled. Every rank must call this.

    With `split_further`, the number that a stored run has is raised if it no longer fits. A deterministic run is
    rehearsed in any case, so that torch refuses an operator before anything is trained or written.
    """
    config, trainer = resolved.config, resolved.config.trainer
    if trainer.accumulate != "auto" and not split_further:
        if trainer.deterministic:
            _try_the_operators(resolved, place)
        return resolved

    rehearsal = Rehearsal(resolved, place, with_the_largest=True)
    answer: int | RunError
    try:
        answer = _fewest_that_fit(rehearsal, config, place)
    except RunError as error:
        answer = RunError(str(error))
    answers = place.world.gather(answer)
    if failure := next((one for one in answers if isinstance(one, RunError)), None):
        raise failure
    count = max(one for one in answers if isinstance(one, int))

    size, device = config.data.batch_size // (trainer.ranks * count), hardware.device_name(place.device)
    reason = f"Micro-batches of {size} image(s) fit the memory of {device}."
    note = " BatchNorm takes its statistics from each." if count > 1 and _normalises_alone(rehearsal, config) else ""
    log.info(f"{KEY}=auto chose {count}. {reason}{note}")
    return replace(resolved, config=config.with_values({KEY: count}), reasons=resolved.reasons | {KEY: reason})


def _try_the_operators(resolved: Resolved, place: Placement) -> None:
    try:
        Rehearsal(resolved, place, with_the_largest=False).run(resolved.config.trainer.micro_batches)
    except Exception as error:
        if not is_out_of_memory(error):  # The run itself will meet that, and has better advice.
            raise


def _fewest_that_fit(rehearsal: Rehearsal, config: Config, place: Placement) -> int:
    """Returns the first split that leaves room to spare, or else the last one that ran at all."""
    images, trainer = config.data.batch_size // config.trainer.ranks, config.trainer
    tight, failure = None, ""
    for count in even_splits(images, at_least=trainer.micro_batches):
        if count == images and _normalises_alone(rehearsal, config):
            failure += (
                " Single images were not tried, because BatchNorm needs several. trainer.freeze_bn=stats allows them."
            )
            break
        try:
            with _limited(place):
                needed_mb = rehearsal.run(count)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if isinstance(error, EvaluationTooLarge) and config.data.eval_batch_size:  # No split makes that smaller.
                raise
            failure = (
                f"{KEY}=auto found no split of the batch that fits {hardware.device_name(place.device)}, down to "
                f"micro-batches of {images // count} image(s). ({allocator_said(error)}) Less memory is needed with "
                f"{_NEEDS_LESS}."
            )
            continue
        has_room = (needed_mb or 0) <= _GPU_FRACTION * hardware.usable_mb(place.device)
        if has_room or count == trainer.accumulate:  # A stored run keeps its split for as long as it can.
            return count
        tight = count
    if tight is None:
        raise RunError(failure)
    return tight


def _normalises_alone(rehearsal: Rehearsal, config: Config) -> bool:
    """Returns whether BatchNorm takes its statistics from one rank's micro-batch."""
    return rehearsal.has_batchnorm and not (config.trainer.sync_bn and config.trainer.ranks > 1)


@contextmanager
def _limited(place: Placement) -> Iterator[None]:
    """Linux grants a process more memory than there is and then kills it, unless it has a limit to run into."""
    on_cpu = place.device.type == "cpu"
    with memory_limit(_CPU_FRACTION * free_mb() / place.processes) if on_cpu else nullcontext():
        yield


def advice_on_memory(config: Config, was_rehearsed: bool) -> tuple[str, str | None]:
    """Returns what to tell a run whose step ran out of memory, and the override that mends it, if there is one."""
    images, now = config.data.batch_size // config.trainer.ranks, config.trainer.micro_batches
    what = f"Out of memory in a training step, with micro-batches of {images // now} image(s)."
    if now == images:
        return f"{what} {KEY} cannot split them further. Less memory is needed with {_NEEDS_LESS}.", None
    if was_rehearsed:  # Another rehearsal would not meet this batch either.
        override = f"{KEY}={even_splits(images, at_least=now + 1)[0]}"
        return f"{what} The steps that {KEY}=auto tried took less. Set {override}.", override
    return f"{what} Set {KEY}=auto, which splits the batch of a step until it fits.", f"{KEY}=auto"
