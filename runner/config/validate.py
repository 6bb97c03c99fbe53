"""Refuses bad keys, values and combinations, and warns of settings that do nothing."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from runner import extras
from runner.config import builtin, catalog, targets
from runner.config.catalog import Entry
from runner.config.catalog.entry import rank_count
from runner.config.ineffective_keys import ineffective_keys
from runner.config.keys import UNSET, Key
from runner.config.schema import SHARED_KEYS, Config
from runner.config.sections import fill_sections
from runner.config.tree import Settings, get, put
from runner.errors import UserError


def validate(raw: Settings, typed: Collection[str] = (), settle_subclass: bool = True) -> tuple[Config, list[str]]:
    """The settings in their plain form, and warnings. `typed` are the keys that the user set.

    Without `settle_subclass` a subclass of a shipped task keeps its settings as they are, as in a saved run.
    """
    settings = copy.deepcopy(raw)
    warnings = fill_sections(settings)
    entries = catalog.entries_in(settings) + _stand_ins(settings, settle_subclass)
    _check_values(settings, SHARED_KEYS | {n: key for entry in entries for n, key in catalog.keys_of(entry).items()})
    check_combinations(settings)
    if any("folds" in entry.keys and "fold" in entry.keys for entry in entries):
        _check_folds(settings["data"])
    if catalog.entry_of("task", settings["task"]):  # a subclass may take more, and is asked once it is built
        _check_fit({entry.group: entry for entry in entries})
    for entry in entries:
        if entry.extra:
            extras.ensure(*entry.extra, f"{entry.group}={entry.file}")
        entry.settle(settings)
    if settings["trainer"]["clip"]["mode"] == "auto":  # no task has asked for clipping
        settings["trainer"]["clip"]["mode"] = "none"
    config = Config.of(settings)
    ineffective = ineffective_keys(config, entries)
    return config, warnings + [f"{key} has no effect {why}." for key, why in ineffective.items() if key in typed]


def _stand_ins(settings: Settings, settle_subclass: bool) -> list[Entry]:
    """Entries for the user's own reader, and for a subclass of a shipped task, which behaves as its parent."""
    found, data = [], settings["data"]
    if not catalog.entry_of("data", data):
        reader = catalog.reader_of(settings)
        ours = {name: key for name, key in reader.keys.items() if not targets.takes_over(data, "data", name)}
        found.append(replace(reader, keys=ours))
    task = settings["task"]
    if settle_subclass and not catalog.entry_of("task", task) and (parent := targets.builtin_parent(task, "task")):
        required = targets.required_arguments(task, "task")
        task |= {key: value for key, value in builtin.defaults_of(parent).items() if key in required} | task
        found.append(
            replace(
                parent,
                keys={name: key for name, key in parent.keys.items() if name in required and key.released is UNSET},
            )
        )
    return found


def _check_values(settings: Settings, keys: dict[str, Key]) -> None:
    for name, key in keys.items():
        value = get(settings, name, UNSET)
        if value is not UNSET:
            try:
                put(settings, name, key.rule(value))
            except ValueError as error:
                raise UserError(f"{name}={_as_typed(value)} is not valid: it must be {error}.") from None


def _as_typed(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def check_combinations(settings: Settings) -> None:
    config, ranks = Config.of(settings), rank_count(settings)
    trainer = config.trainer
    if config.data.batch_size % (ranks * trainer.accumulate):
        raise UserError(
            f"data.batch_size={config.data.batch_size} is the batch of a whole step, so it must be a multiple of "
            f"{ranks} rank(s) times trainer.accumulate={trainer.accumulate}."
        )
    if ranks > 1 and trainer.device not in ("auto", "cpu", "cuda"):
        raise UserError(f"Several ranks cannot share trainer.device={trainer.device}. Use cuda or cpu.")
    if trainer.sync_bn and ranks > 1 and trainer.device == "cpu":
        raise UserError("trainer.sync_bn works on CUDA only. Set trainer.sync_bn=false.")
    if trainer.cudnn_benchmark and trainer.deterministic:
        raise UserError(
            "trainer.cudnn_benchmark chooses kernels by the clock, which trainer.deterministic forbids. Set only one."
        )
    if str(config.monitor.metric).startswith("val_ema/") and not trainer.ema_decay:
        raise UserError(f"monitor.metric={config.monitor.metric} needs trainer.ema_decay, such as 0.999.")


def _check_folds(data: Settings) -> None:
    if data["fold"] is not None and data["folds"] is None:
        raise UserError(f"data.fold={data['fold']} needs data.folds, the number of folds, such as 5.")
    if data["folds"] and (data["fold"] or 0) >= data["folds"]:
        raise UserError(
            f"data.fold counts from 0, so with data.folds={data['folds']} it is at most {data['folds'] - 1}."
        )
    if data["folds"]:
        data["fold"] = data["fold"] or 0


def _check_fit(entries: dict[str, Entry]) -> None:
    """The data, the task and the model must agree on the kind of label."""
    task = entries["task"]
    if entries["data"].labels != task.labels:
        fitting = " or ".join(f"data={name}" for name in _options_for("data", task.labels))
        raise UserError(f"task={task.file} does not fit this data. It goes with {fitting}.")
    if "model" in entries and entries["model"].labels != task.labels:
        raise UserError(
            f"The model does not fit this data, which is for {task.file}. "
            f"Choose model= from: {', '.join(_options_for('model', task.labels))}."
        )


def _options_for(group: str, labels: str | None) -> list[str]:
    return [
        name for name, found in builtin.options(group).items() if catalog.ENTRIES[found["_target_"]].labels == labels
    ]
