"""Replays the step that diverged, to find the cause: the precision, the data, the lr, the optimizer or the model."""

from contextlib import ExitStack, closing
from typing import Any

import msgspec
import torch
from torch.utils._pytree import tree_leaves

from runner.errors import some
from runner.loading.batches import TrainBatches
from runner.training.precision import Precision
from runner.training.progress import MAX_SKIPS_IN_A_ROW, Diverged
from runner.training.state import TrainState
from runner.training.trend import follow, is_runaway
from runner.training.trouble import Remedies, describe_climb

_BAD_GRADIENT = (
    "The loss is finite and its gradient is not, also in fp32, and no step with such a gradient was taken. Look in the "
    "model and the loss for a square root, a logarithm, a norm or a division at zero."
)
_BAD_UPDATE = "Look at its settings, such as eps, and in its update for a division or a square root."
_BAD_MODEL = "The untrained model fails on other batches too. Look at the module named here, and at the loss."


def diagnose(t: TrainState, batches: TrainBatches, error: Diverged, remedies: Remedies) -> dict[str, Any]:
    """Returns the content of divergence.json. Every rank must call this, and it spoils the BatchNorm statistics."""
    step, progress = error.step - 1, t.progress
    fp32 = Precision("fp32", t.precision.device)
    inputs_finite, module, _, _ = _replay(t, batches, step, t.precision)
    _, _, finite_in_fp32, loss = _replay(t, batches, step, fp32)
    _, _, others_finite, other_loss = _replay(t, batches, step - 1 if step else 1, fp32)

    # A skipped step moves no weight, so the lr cannot be why one skip follows another.
    stalled = progress.skips_in_a_row >= MAX_SKIPS_IN_A_ROW
    moved = step > progress.skipped_steps
    if moved and finite_in_fp32 and others_finite:  # One update can do it, and then only fp32 shows the loss's height.
        follow(progress.trend, error.step, min(loss, other_loss), 0.0)
    climb = progress.trend.climb if moved and is_runaway(progress.trend) else None
    calm_step = min(progress.trend.calm_step, step - progress.skips_in_a_row)

    broken = [name for name, parameter in t.model.named_parameters() if not _finite(parameter)]
    if broken and not climb:  # No step is taken with a gradient that is not finite.
        was_taken = _finite(torch.tensor([progress.recent[-1]["loss"], progress.recent[-1]["grad_norm"]]))
        update = error.step if was_taken else step
        passes = " Its further passes through the closure may have overflowed." if t.optimizer.takes_closure else ""
        finding = f"In step {update} the gradient was finite, and the optimizer made {some(broken, 3)} not finite."
        cause, advice = "optimizer", f"{finding}{passes} {_BAD_UPDATE} {remedies.repeat(update)}"
    elif not inputs_finite or (others_finite and not finite_in_fp32 and not climb):
        cause, advice = "data", f"The batch is the cause: look at the samples named here. {remedies.repeat(error.step)}"
    elif climb:  # Then fp16 only overflowed sooner than fp32 would have.
        cause, advice = "lr", f"{describe_climb(climb).capitalize()}. {remedies.lower_lr(climb.calm_step)}"
    elif finite_in_fp32 and t.precision.name != "fp32":
        remedy = remedies.wider_precision(calm_step)
        if stalled and not moved:
            remedy = remedies.after_overflows(progress.recent[-1]["loss_scale"])
        cause, advice = "precision", f"The same step is finite in fp32, and the loss had not run away. {remedy}"
    elif moved and not stalled:
        passes = ", perhaps in the optimizer's further passes" if t.optimizer.takes_closure else ""
        cause, advice = "lr", f"The weights have blown up{passes}. {remedies.lower_lr(calm_step)}"
    else:
        finding = _BAD_GRADIENT if not error.terms and module is None else _BAD_MODEL
        cause, advice = "model", f"{finding} {remedies.repeat(error.step)}"
    return {
        "step": error.step,
        "what": error.what,
        "loss_terms": error.terms,
        "cause": cause,
        "advice": advice,
        "first_non_finite_module": module,
        "inputs_finite": inputs_finite,
        "finite_in_fp32": finite_in_fp32,
        "another_batch_finite": others_finite,
        "lr": t.optimizer.lrs(t.schedule(step)),
        "recent": progress.recent,
        "climb": msgspec.to_builtins(climb),
        "samples": batches.names(step),
    }


def account_of(report: dict[str, Any]) -> str:
    """Returns what `diagnose` found, as lines for the log."""
    recent = report["recent"][-5:]
    return (
        f"  First non-finite output: {report['first_non_finite_module'] or 'none in the forward pass'}\n"
        f"  The same batch in fp32: {'finite' if report['finite_in_fp32'] else 'not finite'}\n"
        f"  Last gradient norms: {', '.join(format(entry['grad_norm'], '.3g') for entry in recent)}\n"
        f"  Last loss scales: {', '.join(format(entry['loss_scale'], 'g') for entry in recent)}\n"
        f"  Samples: {some(report['samples'])}\n"
        f"  {report['advice']}"
    )


def _replay(
    t: TrainState, batches: TrainBatches, step: int, precision: Precision
) -> tuple[bool, str | None, bool, float]:
    """Returns whether the inputs are finite, the first module that is not, whether the gradient is, and the loss."""
    culprits: list[str] = []
    with closing(batches.from_step(step, in_process=True)) as stream:
        micro_batches = next(stream)
    finite, total = True, 0.0
    with ExitStack() as hooks:
        for name, module in t.model.named_modules():

            def note(module: Any, inputs: Any, output: Any, name: str = name) -> None:
                if not culprits and not _finite(output):
                    culprits.append(f"{name or 'model'} ({type(module).__name__})")

            hooks.enter_context(module.register_forward_hook(note))
        for index in range(len(micro_batches)):
            with precision.kernels():
                augmented = t.augmented(step, micro_batches, index)
                with precision.autocast():
                    loss = torch.stack([part.float() for part in t.task.losses(t.model, augmented).values()]).sum()
                total += loss.item() / len(micro_batches)
                trained = [p for p in t.model.parameters() if p.requires_grad]
                with precision.backward_kernels():
                    finite &= _finite([loss, torch.autograd.grad(loss, trained, allow_unused=True)])
    found = t.world.gather((_finite(micro_batches), culprits, finite, total))
    inputs, modules, gradients, losses = zip(*found, strict=True)
    return all(inputs), next((names[0] for names in modules if names), None), all(gradients), sum(losses) / len(losses)


def _finite(tree: Any) -> bool:
    return all(bool(leaf.isfinite().all()) for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
