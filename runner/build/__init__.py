"""The one place where settings become objects. Everything below takes plain arguments."""

from runner.build.batches import build_clock, build_eval_batches, build_workers
from runner.build.data import advice_on, data_identity, data_options, load_data, past_training, read_source
from runner.build.experiment import Experiment, build_experiment, build_loggers
from runner.build.features import FeatureMaker, feature_loader, takes_features, with_features
from runner.build.layout import with_recorded_layout
from runner.build.model import earlier_run, place_model, settle_start, trained_model
from runner.build.sizes import require_eval_size
from runner.build.state import build_schedule, build_switches, build_task, require_fit

__all__ = [
    "Experiment",
    "FeatureMaker",
    "advice_on",
    "build_clock",
    "build_eval_batches",
    "build_experiment",
    "build_loggers",
    "build_schedule",
    "build_switches",
    "build_task",
    "build_workers",
    "data_identity",
    "data_options",
    "earlier_run",
    "feature_loader",
    "load_data",
    "past_training",
    "place_model",
    "read_source",
    "require_eval_size",
    "require_fit",
    "settle_start",
    "takes_features",
    "trained_model",
    "with_features",
    "with_recorded_layout",
]
