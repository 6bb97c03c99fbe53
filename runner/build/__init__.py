"""The one place where settings become objects. Everything below takes plain arguments."""

from runner.build.batches import build_clock, build_eval_batches, build_workers
from runner.build.data import data_identity, data_options, load_data, past_training, read_source
from runner.build.experiment import Experiment, build_experiment, build_loggers
from runner.build.model import build_model, earlier_run, place_model, settle_start
from runner.build.state import build_schedule, build_switches, build_task

__all__ = [
    "Experiment",
    "build_clock",
    "build_eval_batches",
    "build_experiment",
    "build_loggers",
    "build_model",
    "build_schedule",
    "build_switches",
    "build_task",
    "build_workers",
    "data_identity",
    "data_options",
    "earlier_run",
    "load_data",
    "past_training",
    "place_model",
    "read_source",
    "settle_start",
]
