"""The training loop: the same for every task, precision and number of ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from runner.errors import Interrupted
from runner.metrics import Metrics
from runner.status import Status
from runner.training.cadence import Cadence
from runner.training.hardware import peak_memory_mb
from runner.training.monitor import Monitor
from runner.training.recorder import Recorder
from runner.training.state import TrainState
from runner.training.stopping import Stopper


def forward_and_backward(t: TrainState, micro_batches: list[Any]) -> dict[str, torch.Tensor]:
    """Adds the step's scaled gradients to the parameters, and returns its losses. A second call draws the same."""
    step, count = t.progress.step, len(micro_batches)
    step_losses: dict[str, torch.Tensor] = {}
    for index, batch in enumerate(micro_batches):
        t.seed_forward(step, index, count)
        with t.syncing_gradients(index == count - 1), t.precision.kernels():
            batch = t.task.augment(batch, t.clock.fractional_epoch(step))
            with t.precision.autocast():
                losses = t.task.losses(t.network, batch)
            losses = {name: loss / count for name, loss in losses.items()} if count > 1 else losses
            first, *others = losses.values()
            t.precision.backward(sum(others, first))
        for name, loss in losses.items():
            value = loss.detach().float()
            step_losses[name] = step_losses[name] + value if name in step_losses else value
    return step_losses


def take_step(t: TrainState, micro_batches: list[Any]) -> None:
    """Takes one optimizer step. On a GPU it reads nothing back, unless the optimizer has no fused form."""
    t.optimizer.set_lr_factor(t.schedule(t.progress.step))
    losses = forward_and_backward(t, micro_batches)
    t.precision.unscale(t.optimizer.inner)
    norm = t.optimizer.gradient_norm()  # This is the true norm: unscaled, and before clipping.
    t.optimizer.clip(norm)
    with t.optimizer.kernels():
        skipped = t.precision.step(t.optimizer.inner, norm)
    t.optimizer.zero_grad()
    if t.ema is not None:
        t.ema.update(t.model, skipped)

    t.progress.step += 1  # The schedule advances even when fp16 skips the step.
    t.step_metrics.add(losses, norm, t.precision.scale(), skipped)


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
                take_step(t, micro_batches)
            close_step()
    except Interrupted:  # A signal does not wait for a long evaluation to end.
        save()
        return Status.INTERRUPTED
    return Status.FINISHED
