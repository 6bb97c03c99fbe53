"""The one place where settings become objects: `resolve`, and then `build_experiment`.

The layers below this one take plain arguments.
"""

# TRANSITION: all below
# ruff: noqa
from typing import Any

from runner.setup import experiment as _experiment, features as _features, layout as _layout, resolve as _resolve
from runner.setup.batches import Feeder, build_clock, build_workers
from runner.setup.data import data_identity, data_options, load_data, past_training, read_source
from runner.setup.data import advice_on as _advice_on
from runner.setup.experiment import Experiment
from runner.setup.features import feature_loader, takes_features
from runner.setup.loggers import build_loggers
from runner.setup.model import trained_model
from runner.setup.sizes import require_eval_size
from runner.setup.state import build_schedule, build_task, build_torch_flags
from runner.tasks.kinds import require_fit


def advice_on(config: Any, data: Any) -> Any:
    return (
        _advice_on(config, data)
        if config.data.image_size != "auto" and config.node("data").get("eval_crop") != "auto"
        else []
    )


def initial_run(config: Any) -> Any:
    from pathlib import Path
    from runner.models.init_from import InitialRun

    return InitialRun(Path(config.init_from)) if config.init_from else None


def settle_start(config: Any, earlier: Any) -> Any:
    choices = _resolve._Choices(config)
    if earlier:
        _resolve._follow_initial_run(choices, earlier)
    choices.settle({"data.split_by": "content"}, "")
    return choices.config


def build_experiment(config: Any, data: Any, place: Any, earlier: Any = None, resumed: Any = None) -> Experiment:
    return _experiment.build_experiment(_resolve.resolve(config, lambda _: data, 1, resumed), place)


def with_features(experiment: Any, place: Any) -> Experiment:
    return _features.with_features(experiment)


def with_recorded_layout(config: Any, checkpoint: Any, device: Any) -> Any:
    return config.with_values(
        {"trainer.channels_last": _layout.channels_last(config, device, checkpoint.channels_last)}
    )


def place_model(config: Any, model: Any, device: Any) -> None:
    _layout.place_model(model, device, _layout.channels_last(config, device))


def build_eval_batches(config: Any, split: Any, prep: Any, task: Any, place: Any, workers: Any) -> Any:
    return Feeder(config, prep, task, place, workers, _layout.channels_last(config, place.device)).evaluation(split)


def FeatureMaker(config: Any, probe: Any, prep: Any, definition: Any, task: Any, place: Any, workers: Any) -> Any:
    feeder = Feeder(config, prep, task, place, workers, _layout.channels_last(config, place.device))
    return _features.FeatureMaker(feeder, probe, definition)
