"""Runs a model over a split, each sample once, whatever the number of ranks."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import torch
from torch import nn

from runner.errors import EvaluationTooLarge, UserError, allocator_said, is_out_of_memory
from runner.loading.batches import EvalBatches
from runner.metrics import Metrics
from runner.tasks.task import Task
from runner.training.precision import Precision
from runner.training.stopping import Stopper
from runner.training.world import World


def predict_batch(model: nn.Module, task: Task, batch: Any, precision: Precision, batch_size: int) -> Any:
    try:
        with torch.no_grad(), precision.kernels(), precision.autocast():
            return task.predict(model, batch)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        remedy = f"data.eval_batch_size={batch_size // 2} or less"
        if batch_size == 1:
            remedy = "trainer.eval_amp=fp16, or a smaller data.image_size"
        raise EvaluationTooLarge(
            f"Out of memory in evaluation, with batches of {batch_size} image(s). Set {remedy}, with "
            f"allow_changes=true if a run is to go on. {allocator_said(error)}"
        ) from error


def predictions_of(
    model: nn.Module, task: Task, batches: EvalBatches, precision: Precision, world: World
) -> Generator[Any, None, None]:
    """Yields what the task predicts for each of this rank's batches. `model` must be bare, as DDP would deadlock."""
    was_training = model.training
    model.eval()
    try:
        with closing(batches.shard(world.rank, world.size)) as shard:
            for batch in shard:
                yield predict_batch(model, task, batch, precision, min(batches.batch_size, len(batches.dataset)))
    finally:
        model.train(was_training)


def evaluate(
    model: nn.Module,
    task: Task,
    batches: EvalBatches,
    precision: Precision,
    world: World,
    stopper: Stopper | None = None,
) -> tuple[Metrics, list[Any]]:
    """Returns the split's scores, and its predictions in the dataset's order. Raises Interrupted on a signal."""
    world.align(model.buffers())  # Each rank has gathered its own BatchNorm statistics.
    mine = []
    for predicted in predictions_of(model, task, batches, precision, world):
        mine.append(predicted)
        if stopper and stopper.signal:
            break
    if stopper:
        stopper.raise_if_signalled()
    shards = world.gather(mine)
    predictions = [shards[index % world.size][index // world.size] for index in range(len(batches))]
    scores = plain_scores(task.score(predictions, batches.dataset)) if world.leads else {}
    return world.share(scores), predictions


def plain_scores(scores: Any) -> Metrics:
    # NumPy numbers would make a checkpoint that weights_only refuses.
    try:
        return {str(name): None if value is None else float(value) for name, value in scores.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"The task's score() must return a dict of numbers: {error}") from error
