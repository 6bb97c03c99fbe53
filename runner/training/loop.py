"""The training loop: the same for every task, precision and number of ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from runner.errors import Interrupted
from runner.metrics import Metrics
from runner.status import Status
from runner.training.cadence import Cadence
from runner.training.closure import Closure
from runner.training.hardware import peak_memory_mb
from runner.training.monitor import Monitor
from runner.training.recorder import Recorder
from runner.training.state import TrainState, copied
from runner.training.stopping import Stopper
from runner.training.watching import WatchedStep


def forward_and_backward(t: TrainState, micro_batches: list[Any], factor: float = 1.0) -> dict[str, torch.Tensor]:
    """Gives the parameters the step's gradients, times the loss scale and `factor`, and returns its losses."""
    step, count = t.progress.step, len(micro_batches)
    step_losses: dict[str, torch.Tensor] = {}
    for index in range(count):
        with t.syncing_gradients(index == count - 1), t.precision.kernels():
            batch = t.augmented(step, micro_batches, index)
            with t.precision.autocast():
                losses = t.task.losses(t.network, batch)
            losses = {name: loss / count for name, loss in losses.items()} if count > 1 else losses
            first, *others = losses.values()
            t.precision.backward(sum(others, first), factor)
        for name, loss in losses.items():
            value = loss.detach().float()
            step_losses[name] = step_losses[name] + value if name in step_losses else value
    return step_losses


def take_step(t: TrainState, micro_batches: list[Any], watched: bool = False) -> WatchedStep | None:
    """Takes one optimizer step. On a GPU it reads nothing back, unless it is watched or the optimizer is not fused."""
    kept = copied(micro_batches) if watched or t.optimizer.takes_closure else []
    losses = forward_and_backward(t, micro_batches)
    t.precision.unscale(t.optimizer.inner)
    norm = t.optimizer.gradient_norm()  # This is the true norm: unscaled, and before clipping.
    seen = t.watched_step(kept) if watched else None
    t.optimizer.clip(norm)

    closure = None
    if t.optimizer.takes_closure:
        closure = Closure(t, losses, lambda factor: forward_and_backward(t, copied(kept), factor))
    with t.optimizer.at_lr_factor(t.schedule(t.progress.step)):
        skipped = t.precision.step(t.optimizer.inner, norm, closure)
    t.optimizer.zero_grad()
    if t.ema is not None:
        t.ema.update(t.model, skipped)

    t.progress.step += 1  # The schedule advances even when fp16 skips the step.
    t.step_metrics.add(losses, norm, t.precision.scale(), skipped)
    return seen


def train(
    t: TrainState,
    batches: Iterator[list[Any]],
    validate: Callable[[], Metrics],
    monitor: Monitor,
    cadence: Cadence,
    recorder: Recorder,
    stopper: Stopper,
) -> str:
    """Trains from `t.progress` on. Returns finished, paused or interrupted, or raises Diverged."""
    progress, clock, timer = t.progress, t.clock, t.progress.timer

    def save() -> None:
        with timer("saving"):
            t.check_finite()
            t.refresh_eval_weights()
            recorder.save(t.state_dict, progress)
        stopper.saved()

    def close_step() -> None:
        """Logs, evaluates and saves as due."""
        step = progress.step
        if cadence.logs(clock, step):
            with timer("compute"):
                t.step_metrics.flush()
            scores: Metrics = {}
            if cadence.evaluates(clock, step):
                with timer("evaluation"):
                    t.check_finite()
                    scores = monitor.review(validate(), progress)
            epoch_over = clock.completes_epochs(step) or step >= clock.total_steps
            row = progress.take_row(clock, epoch_over, peak_memory_mb(t.precision.device))
            recorder.log(row | t.optimizer.lrs(t.schedule(step - 1)) | scores)
        progress.closed_step = step
        recorder.advance(progress)
        if cadence.saves(clock, step):
            save()

    t.model.train()
    try:
        if progress.closed_step < progress.step:  # The last invocation ended inside an evaluation.
            close_step()
        while progress.step < clock.total_steps and not monitor.out_of_patience(progress):
            request = stopper.request(progress.step)
            if request:
                save()
                if request != "checkpoint":
                    return request
            with timer("data"):
                micro_batches = next(batches)
            with timer("compute"):
                seen = take_step(t, micro_batches, bool(t.watchers) and cadence.logs(clock, progress.step + 1))
            if seen:
                with timer("watching"):
                    progress.watched, seen = t.watchers.measure(seen), None
            close_step()
    except Interrupted:  # A signal does not wait for a long evaluation to end.
        save()
        return Status.INTERRUPTED
    return Status.FINISHED
