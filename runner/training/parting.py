"""Finds in two runs' traces the step after which their weights differ, and where in that step the difference began."""

import math
from dataclasses import dataclass
from typing import Literal

from runner.training.tracing import Checksum, Checksums, StepTrace, Tracer

Stage = Literal["weights", "data", "forward", "gradient", "update"]


@dataclass(frozen=True)
class Parting:
    step: int  # 0 if the initial weights differ
    stage: Stage
    module: str | None
    evidence: str


def parting_of(a: Tracer, b: Tracer) -> Parting | None:
    """Returns None if the weights are equal after each step that both saw."""
    steps = sorted(a.steps.keys() & b.steps.keys())
    if not are_equal(a.first_weights, b.first_weights):
        return _at_the_start(a.first_weights, b.first_weights)
    step = next((step for step in steps if not are_equal(a.steps[step].weights, b.steps[step].weights)), None)
    if step is None:
        return None
    stage, module, evidence = _cause(a.steps[step], b.steps[step])
    if stage == "update":
        # At an lr of zero, a gradient moves no weight, but it still enters the optimizer's state.
        for earlier in range(steps[0], step):
            one, other = a.steps[earlier], b.steps[earlier]
            if not (one.overflowed and other.overflowed) and not are_equal(one.gradients, other.gradients):
                stage, module, evidence = _cause(one, other)
                return Parting(step, stage, module, f"It began in step {earlier}, which moved no weight. {evidence}")
    return Parting(step, stage, module, evidence)


def are_equal(a: Checksums, b: Checksums) -> bool:
    """Tensors are matched by their order, since a layer without weights renumbers those after it."""
    return list(a.values()) == list(b.values())


def _at_the_start(a: Checksums, b: Checksums) -> Parting:
    if [checksum.size for checksum in a.values()] == [checksum.size for checksum in b.values()]:
        return Parting(0, "weights", _first_unequal(a, b), f"The initial weights differ, in {_count(a, b)}.")
    return Parting(0, "weights", _first_unequal(a, b), "The models differ in the number or the sizes of their tensors.")


def _cause(a: StepTrace, b: StepTrace) -> tuple[Stage, str | None, str]:
    """Returns the stage, the module and the evidence, for a step that began with equal weights."""
    if are_equal(a.gradients, b.gradients) and are_equal(a.buffers, b.buffers):
        lrs = next((f" The lr was {x:.6g} and {y:.6g}." for x, y in zip(a.lrs, b.lrs, strict=False) if x != y), "")
        evidence = (
            f"The gradients are the same before clipping, and the update differs in {_count(a.weights, b.weights)}."
        )
        return "update", _first_unequal(a.weights, b.weights), evidence + lrs
    losses = f"The losses are {a.loss:.9g} and {b.loss:.9g}."
    if sorted(a.batch.values()) != sorted(b.batch.values()):
        return "data", None, f"The batches differ in their images, labels or augmentation. {losses}"

    split = ""
    if a.micro_batches != b.micro_batches:
        split = f" The batch is taken in {a.micro_batches} and in {b.micro_batches} part(s), which changes rounding."
    if module := _first_unmatched(a.outputs, b.outputs):
        evidence = f"The batch is the same, and this module's output is the first to differ. {losses}{split}"
        return "forward", module, evidence
    if not are_equal(a.buffers, b.buffers):
        evidence = f"Its buffers, such as running statistics, differ.{split}"
        return "forward", _first_unequal(a.buffers, b.buffers), evidence
    if not math.isclose(a.loss, b.loss, rel_tol=1e-5 if split else 0):
        seen = (
            "The model's outputs are the same" if a.outputs and b.outputs else "A compiled model's modules are hidden"
        )
        return "forward", None, f"{seen}, and the loss differs. {losses}"
    module = _first_unmatched(_backward_of(a, b), _backward_of(b, a)) or _first_unequal(a.gradients, b.gradients)
    overflow = " One of the gradients overflowed, so that step was not taken." if a.overflowed != b.overflowed else ""
    return "gradient", module, f"The loss is the same, and the backward pass first differs here.{overflow}{split}"


def _backward_of(trace: StepTrace, other: StepTrace) -> Checksums:
    """Leaves out the gradients that the other run's modules did not hand back, because all before them was frozen."""
    theirs = {place.module for place in other.outputs}
    return {
        place: checksum
        for place, checksum in trace.backward.items()
        if place in other.backward or place in trace.gradients or place.module not in theirs
    }


def _count(a: Checksums, b: Checksums) -> str:
    return f"{sum(x != y for x, y in zip(a.values(), b.values(), strict=False))} of {len(a)} tensors"


def _first_unequal(a: Checksums, b: Checksums) -> str | None:
    """Returns the module of the first tensor that differs. Where only one run has that tensor, it is that one's."""
    for (place, one), (other_place, other) in zip(a.items(), b.items(), strict=False):
        if one != other:
            return _name((other_place if place in b and other_place not in a else place).module)
    extra = [*list(a)[len(b) :], *list(b)[len(a) :]]
    return _name(extra[0].module) if extra else None


def _first_unmatched(a: Checksums, b: Checksums) -> str | None:
    """Returns the first module that gave a value which appears nowhere in the other run.

    Names and places play no part, so a module that only one run has is named exactly if it changes something.
    """
    found = []
    for own, other in ((a, set(b.values())), (b, set(a.values()))):
        seen: set[Checksum] = set()
        repeats = 0  # Containers and idle layers hand on a value that was seen before.
        for place, checksum in own.items():
            if other and checksum not in other:
                found.append(((len(seen), repeats, -len(own)), _name(place.module)))
                break
            repeats = repeats + 1 if checksum in seen else 0
            seen.add(checksum)
    return min(found, key=lambda candidate: candidate[0])[1] if found else None


def _name(module: str) -> str:
    return module or "model"
