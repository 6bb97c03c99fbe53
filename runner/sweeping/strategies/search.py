"""A search in which Optuna proposes each trial from the scores of those before it."""

import logging
import shlex
import sys
from typing import Annotated, Any

import msgspec
import yaml
from omegaconf import DictConfig, OmegaConf

from runner import extras
from runner.config.overrides import key_of
from runner.config.tree import get
from runner.errors import UserError
from runner.metrics import is_finite, natural_mode
from runner.status import Status
from runner.storage.files import write_atomically
from runner.sweeping.launching import Dispatcher, Trial
from runner.sweeping.plan import Plan, Point
from runner.sweeping.strategies.base import Strategy, goodness

log = logging.getLogger(__name__)

_OLDEST_OPTUNA = 4
_RANGES_AS_OVERRIDES = (
    "its values would not be checked before the search starts. Give each range as an override, as in "
    "'optimizer.momentum=interval(0.5,0.99)'"
)
_REFUSED = {
    "_target_": "the runner asks Optuna for the trials itself. Leave the key out, and set hydra/sweeper=optuna",
    "storage": "a search keeps its trials in its own folder. Leave the key out",
    "search_space": _RANGES_AS_OVERRIDES,
    "custom_search_space": _RANGES_AS_OVERRIDES,
}
_IGNORED = ("direction", "study_name", "max_failure_rate")


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of `hydra.sweeper`, which conf/hydra/sweeper/optuna.yaml explains. The plan has read `params`."""

    n_trials: Annotated[int, msgspec.Meta(ge=1)]
    n_jobs: Annotated[int, msgspec.Meta(ge=1)]
    sampler: dict[str, Any]


class Search(Strategy):
    """Saves each trial's values before it runs, so that it continues whatever the sampler would propose today."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        if plan.sections:
            raise UserError("This sweep chooses its jobs itself, so it cannot have a search too. Set tune's own keys.")
        self._options = _read_options(plan.config.hydra.sweeper)
        _require_optuna()
        from runner.sweeping.optuna_study import OptunaStudy

        monitor = plan.samples[0].config.monitor
        mode = monitor.mode or natural_mode(monitor.metric or "")
        self._study = OptunaStudy(plan.axes, self._options.sampler, minimize=mode == "min")
        self._warn_of_ranges()

    @staticmethod
    def applies(plan: Plan) -> bool:
        return plan.searching

    @property
    def most_runs(self) -> int:
        return self._options.n_trials

    def _warn_of_ranges(self) -> None:
        """A range that was written for one optimizer may leave out another's own value."""
        plan, seen = self.plan, set()
        intervals: dict[str, Any] = {key: axis.value() for key, axis in plan.axes.items() if axis.is_interval_sweep()}
        for sample in plan.samples:
            if (others := tuple(line for line in sample.overrides if key_of(line) not in intervals)) not in seen:
                seen.add(others)
                unsearched = plan.point(others)
                for key, span in intervals.items():
                    low, high = span.start, span.end
                    if is_finite(own := get(unsearched.config.settings, key)) and own and not low <= own <= high:
                        plan.warnings.append(
                            f"The range of {key}, {low:g} to {high:g}, leaves out the {own:g} that "
                            f"optimizer={unsearched.choices.get('optimizer')} would run with."
                        )

    def run(self, dispatcher: Dispatcher) -> None:
        study, notes = self._study, dispatcher.manifest.sweep
        saved = [values for values in notes.search_trials if study.covers(values)]
        for first in range(0, self.most_runs, self._options.n_jobs):
            batch = []
            for index in range(first, min(first + self._options.n_jobs, self.most_runs)):
                if index < len(saved):
                    trial, values = study.repeat(saved[index]), saved[index]
                else:
                    trial, values = study.ask(len(notes.search_trials))
                    notes.search_trials.append(values)  # The dispatcher saves the notes before it launches a job.
                batch.append((trial, self._point(study.overrides(values), dispatcher)))
            outcomes = dispatcher.run([Trial(point) for _, point in batch if point])
            if any(outcome.status == Status.PAUSED for outcome in outcomes):
                log.info("A trial is paused, so the search waits for it.")
                return
            scores = (goodness(outcome, "best") for outcome in outcomes)
            for trial, point in batch:
                study.tell(trial, next(scores) if point else None)
        results = yaml.safe_dump({"name": "optuna"} | study.best(), sort_keys=False)
        write_atomically(self.plan.directory / "optimization_results.yaml", results.encode())

    def _point(self, overrides: list[str], dispatcher: Dispatcher) -> Point | None:
        """Returns the trial's job, or None if values that are each valid cannot be combined."""
        try:
            return self.plan.point([*self.plan.samples[0].overrides, *overrides])
        except UserError as error:
            log.error(str(error))
            dispatcher.failures += 1
            return None


def _read_options(sweeper: DictConfig) -> _Options:
    for key, advice in _REFUSED.items():
        if sweeper.get(key):
            raise UserError(f"hydra.sweeper.{key} is not supported: {advice}.")
    given = {key: sweeper[key] for key in sweeper if key not in ("params", *_REFUSED, *_IGNORED)}
    if OmegaConf.is_dict(given.get("sampler")):
        given["sampler"] = dict(given["sampler"])
    try:
        return msgspec.convert(given, _Options, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"hydra.sweeper: {str(error).replace('$.', 'hydra.sweeper.')}.") from error


def _require_optuna() -> None:
    installed = extras.require("optuna", "optuna", "A search").__version__
    if int(installed.partition(".")[0]) < _OLDEST_OPTUNA:
        pip = shlex.join([sys.executable, "-m", "pip"])
        raise UserError(
            f"A search needs Optuna {_OLDEST_OPTUNA} or later, and {installed} is installed. Upgrade it with:\n"
            f"  {pip} uninstall -y hydra-optuna-sweeper\n  {pip} install --upgrade optuna"
        )
