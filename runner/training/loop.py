"""The training loop: the same for every task, precision and number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from runner.errors import Interrupted
from runner.metrics import Metrics
from runner.status import Status
from runner.training.hardware import peak_memory_mb
from runner.training.monitor import Monitor
from runner.training.recorder import Recorder
from runner.training.state import TrainState
from runner.training.stopping import Stopper


@dataclass(frozen=True)
class Cadence:
    log_steps: int
    eval_epochs: int
    checkpoint_steps: int | None


def take_step(t: TrainState, micro_batches: list[Any]) -> None:
    """Takes one optimizer step. On a GPU it reads nothing back, unless the optimizer has no fused form."""
    step, count = t.progress.step, len(micro_batches)
    t.optimizer.set_lr_factor(t.schedule(step))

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

    t.precision.unscale(t.optimizer.inner)
    norm = t.optimizer.gradient_norm()  # This is the true norm: unscaled, and before clipping.
    t.optimizer.clip(norm)
    with t.optimizer.kernels():
        skipped = t.precision.step(t.optimizer.inner, norm)
    t.optimizer.zero_grad()
    if t.ema is not None:
        t.ema.update(t.model, skipped)

    t.progress.step += 1  # The schedule advances even when fp16 skips the step.
    t.step_metrics.add(step_losses, norm, t.precision.scale(), skipped)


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
        last = step >= clock.total_steps
        epoch_over = clock.completes_epochs(step)
        evaluate = last or clock.completes_epochs(step, cadence.eval_epochs)
        if evaluate or epoch_over or step % cadence.log_steps == 0:
            with timer("compute"):
                t.step_metrics.flush()
            scores: Metrics = {}
            if evaluate:
                with timer("evaluation"):
                    t.check_finite()
                    scores = monitor.review(validate(), progress)
            row = progress.take_row(clock, epoch_over or last, peak_memory_mb(t.precision.device))
            recorder.log(row | t.optimizer.lrs(t.schedule(step - 1)) | scores)
        progress.closed_step = step
        recorder.advance(progress)
        if evaluate or (cadence.checkpoint_steps and step % cadence.checkpoint_steps == 0):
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
