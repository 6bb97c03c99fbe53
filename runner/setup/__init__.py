"""The one place where settings become objects. The layers below this one take plain arguments."""

from runner.setup.batches import build_clock, build_eval_batches, build_workers
from runner.setup.data import advice_on, data_identity, data_options, load_data, past_training, read_source
from runner.setup.experiment import Experiment, build_experiment, build_loggers
from runner.setup.features import FeatureMaker, feature_loader, takes_features, with_features
from runner.setup.layout import with_recorded_layout
from runner.setup.model import initial_run, place_model, settle_start, trained_model
from runner.setup.sizes import require_eval_size
from runner.setup.state import build_schedule, build_task, build_torch_flags, require_fit

__all__ = [
    "Experiment",
    "FeatureMaker",
    "advice_on",
    "build_clock",
    "build_eval_batches",
    "build_experiment",
    "build_loggers",
    "build_schedule",
    "build_task",
    "build_torch_flags",
    "build_workers",
    "data_identity",
    "data_options",
    "feature_loader",
    "initial_run",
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
