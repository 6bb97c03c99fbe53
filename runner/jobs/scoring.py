"""A session's evaluations: in training, at a tuning trial's cut, and at the end."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn

from runner.loading.batches import EvalBatches
from runner.metrics import Metrics, is_finite, of_split
from runner.setup.experiment import Experiment
from runner.storage.checkpoints import Checkpoints, read_checkpoint
from runner.storage.directory import RunDirectory
from runner.storage.mistakes import Mistake
from runner.storage.records import Best, Cut
from runner.tasks.builtin import BuiltinTask
from runner.tasks.drawing import as_jpeg
from runner.tasks.task import Task
from runner.training.evaluation import evaluate
from runner.training.jackknife import group_numbers, jackknife
from runner.training.recorder import Recorder
from runner.training.stopping import Stopper

_MISTAKES = 16
_Evaluation = tuple[Metrics, list[Any]]


class Scorer:
    """Scores a run's weights. Every rank must make the same calls.

    A prefix names a split and its weights, as in the metrics: val, val_ema or test.
    """

    def __init__(self, experiment: Experiment, run: RunDirectory, recorder: Recorder, stopper: Stopper) -> None:
        self._experiment, self._run, self._recorder, self._stopper = experiment, run, recorder, stopper
        self._state = experiment.state
        self._tasks: dict[str, Task] = {}  # These hold validation's thresholds, by the prefix that they score.
        self._kept: dict[
            tuple[int, str], _Evaluation
        ] = {}  # These are the best and the latest step's, by step and prefix.

    def validate(self) -> Metrics:
        state = self._state
        metrics: Metrics = {}
        best_step = state.progress.best.step if state.progress.best else None
        self._kept = {place: kept for place, kept in self._kept.items() if place[0] == best_step}
        for prefix, model in state.candidates().items():
            scores, predictions = self._evaluate(model, state.progress.step, prefix)
            if prefix == "val" and state.world.leads:
                self._recorder.log_pictures(state.task.pictures(predictions, self._batches(prefix).dataset))
            metrics |= {f"{prefix}/{name}": value for name, value in scores.items()}
        return metrics

    def score_cut(self) -> None:
        """Scores a paused trial. The score stays out of the history, so that going on equals the unbroken run."""
        state, monitor = self._state, self._experiment.monitor
        prefix, _, name = monitor.metric.partition("/")
        models = {one: model for one, model in state.candidates().items() if one.startswith(prefix)}
        values = [self._evaluate(model, state.progress.step, one)[0].get(name) for one, model in models.items()]
        value = (max if monitor.mode == "max" else min)(filter(is_finite, values), default=None)
        if state.world.leads:
            self._run.update_meta(cut=Cut(state.progress.step, value))

    def score_end(self, best: Best) -> None:
        """Scores the test split with the best weights, which the model then holds, and saves the jackknife."""
        state, has_test = self._state, "test" in self._experiment.eval_batches
        step, chosen = state.progress.step, "val_ema" if best.selected == "ema" else "val"
        last = {prefix: self._evaluate(model, step, prefix) for prefix, model in state.candidates().items()}
        if has_test or (best.step, chosen) not in self._kept:
            file = Checkpoints(self._run.path).best
            state.model.load_state_dict(state.world.lead(lambda: read_checkpoint(file).selected_weights))
        self._tasks["test"] = state.task.calibrated(of_split(best.metrics, chosen))
        at_best = {chosen: self._evaluate(state.model, best.step, chosen)}
        if has_test:
            at_best["test"] = self._evaluate(state.model, best.step, "test")
            self._recorder.log_test({f"test/{name}": value for name, value in at_best["test"][0].items()})
        if state.world.leads:
            at_last = self._jackknife(last)
            known = {}
            if best.step == step:  # The jackknife of these weights need not be computed twice.
                known = {name: values for name, values in at_last.items() if name.startswith(f"{chosen}/")}
            pending = {prefix: found for prefix, found in at_best.items() if prefix != chosen or not known}
            self._run.write_jackknife({"step": step, "last": at_last, "best": known | self._jackknife(pending)})
            self._recorder.log_mistakes(partial(self._mistakes, at_best[chosen][1]))

    def _mistakes(self, predictions: list[Any]) -> Iterator[Mistake]:
        data = self._experiment.data
        split, context = data.splits["val"], {"classes": data.classes, **data.splits["train"].details()}
        task = self._state.task
        review = isinstance(task, BuiltinTask) and task.review_images(
            predictions, self._batches("val").dataset, context
        )
        if not review:
            return
        for index in review.worst(_MISTAKES):
            if (image := split.picture(index, review.least_side(index))) is not None:
                yield split.name(index), "; ".join(review.caption(index)), as_jpeg(review.draw(index, image))

    def _jackknife(self, evaluations: dict[str, _Evaluation]) -> dict[str, list[Any]]:
        """A fold also gives its answers, because a mean over classes cannot be pooled from the folds' own."""
        data = self._experiment.data
        found: dict[str, list[Any]] = {}
        for prefix, (scores, predictions) in evaluations.items():
            task, split = self._tasks.get(prefix, self._state.task), data.splits[prefix.removesuffix("_ema")]
            left_out = jackknife(task, predictions, self._batches(prefix).dataset, scores, split.groups)
            found |= {f"{prefix}/{name}": values for name, values in left_out.items()}
            is_fold = data.folds and prefix != "test"
            if is_fold and isinstance(task, BuiltinTask) and (answers := task.answers(predictions)):
                parts = *answers, group_numbers(len(split), split.groups)
                found[f"{prefix}/answers"] = [part.tolist() for part in parts]
        return found

    def _evaluate(self, model: nn.Module, step: int, prefix: str) -> _Evaluation:
        if (step, prefix) not in self._kept:
            task, precision = self._tasks.get(prefix, self._state.task), self._experiment.eval_precision
            self._kept[step, prefix] = evaluate(
                model, task, self._batches(prefix), precision, self._state.world, self._stopper
            )
        return self._kept[step, prefix]

    def _batches(self, prefix: str) -> EvalBatches:
        return self._experiment.eval_batches[prefix.removesuffix("_ema")]
