"""Refuses bad keys, values and combinations, and warns of settings that do nothing."""

import copy
import os
import re
from collections.abc import Collection
from typing import Any

from runner import extras
from runner.config import shipped
from runner.config.rules import RULES
from runner.config.tree import Settings, flatten, get, merged, put, under
from runner.errors import UserError, nearest

_ABSENT = object()
_NEEDS_ROOT = ("runner.components.image_folder", "runner.components.label_table")
_DETECTION_DATA = ("runner.components.coco", "runner.components.shapes")
_DETECTORS = ("runner.components.torchvision_detector", "runner.components.backbone_detector")


def unknown_key(key: str) -> UserError:
    known = [*shipped.known_keys(), *shipped.GROUPS, "experiment", "sweeps"]
    namesakes = sorted(name for name in known if name.endswith(f".{key.rpartition('.')[2]}") and name != key)
    hint = f" Did you mean {' or '.join(namesakes)}?" if namesakes else nearest(key, known)
    return UserError(f"Unknown setting {key}.{hint} `--cfg job` lists the settings in effect.")


def is_shipped(section: Settings) -> bool:
    return section.get("_target_") in shipped.targets()


def validate(raw: Settings, typed: Collection[str] = ()) -> tuple[Settings, list[str]]:
    """The settings in their plain form, and warnings. `typed` are the keys that the user set."""
    settings = copy.deepcopy(raw)
    warnings = _check_keys(settings)
    _check_values(settings)
    _check_combinations(settings)
    _check_task(settings)
    warnings += [f"{key} has no effect {why}." for key, why in _idle_keys(settings).items() if key in typed]
    return settings, warnings


def completed(saved: Settings) -> Settings:
    """Saved settings with today's defaults for the keys that they lack."""
    settings = copy.deepcopy(saved)
    _check_keys(settings)
    return settings


def _check_keys(settings: Settings) -> list[str]:
    """Also fills in the keys that a config leaves out."""
    root = shipped.root()
    _refuse_unknown({k: v for k, v in settings.items() if k not in shipped.GROUPS}, root, "")
    settings.update(merged(root, settings))
    warnings = []
    for group in (*shipped.COMPONENT_GROUPS, "scheduler", "trainer"):
        section = settings.get(group)
        if not isinstance(section, dict) or (group in shipped.COMPONENT_GROUPS and "_target_" not in section):
            hint = " A data file of your own starts with `defaults: [custom, _self_]`." if group == "data" else ""
            raise UserError(f"{group} needs a _target_, or one of: {', '.join(shipped.options(group))}.{hint}")
        defaults = shipped.defaults_for(group, section)
        if defaults is None and group in ("scheduler", "data"):
            raise UserError(
                f"{group} must build on one of: {', '.join(shipped.options(group))}. "
                f"Start your file with `defaults: [{'custom' if group == 'data' else 'cosine'}, _self_]`."
            )
        if defaults is None:
            continue  # the user's own component is checked against its signature once it is imported
        for key in [key for key in section if key not in shipped.keys_of(defaults)]:
            owners = [name for name, found in shipped.options(group).items() if key in shipped.keys_of(found)]
            if not owners:
                raise unknown_key(f"{group}.{key}")
            warnings.append(f"{group}.{key} has no effect here: it belongs to {group}={' or '.join(owners)}.")
            del section[key]
        _refuse_unknown({k: v for k, v in section.items() if k in defaults}, defaults, f"{group}.")
        if group != "optimizer":  # a user's file for a torch optimizer gets torch's defaults, not ours
            settings[group] = merged(copy.deepcopy(defaults), section)
    return warnings + _check_loggers(settings)


def _check_loggers(settings: Settings) -> list[str]:
    loggers = settings["logger"] = settings.get("logger") or {}
    warnings = []
    for name, node in list(loggers.items()):
        defaults = shipped.options("logger").get(name, {}).get(name)
        if not isinstance(node, dict) or ("_target_" not in node and not defaults):
            raise unknown_key(f"logger.{name}")
        if "_target_" not in node:
            warnings.append(f"logger.{name}.* has no effect without logger={name}.")
            del loggers[name]
        elif defaults and node["_target_"] == defaults["_target_"]:
            _refuse_unknown(node, defaults, f"logger.{name}.")
            loggers[name] = merged(defaults, node)
    return warnings


def _refuse_unknown(section: Settings, defaults: Settings, prefix: str) -> None:
    for key, value in section.items():
        if key not in defaults:
            inner = next(iter(flatten(value)), None) if isinstance(value, dict) else None
            raise unknown_key(f"{prefix}{key}.{inner}" if inner else f"{prefix}{key}")
        if isinstance(defaults[key], dict) and f"{prefix}{key}" not in shipped.OPEN_MAPPINGS:
            if not isinstance(value, dict):
                keys = ", ".join(f"{prefix}{key}.{inner}" for inner in defaults[key])
                raise UserError(f"{prefix}{key} is a section, not a value. Set {keys}.")
            _refuse_unknown(value, defaults[key], f"{prefix}{key}.")


def _check_values(settings: Settings) -> None:
    own = [group for group in shipped.COMPONENT_GROUPS if not is_shipped(settings[group])]
    for key, rule in RULES.items():
        value = get(settings, key, _ABSENT)
        if value is _ABSENT or (under(key, *own) and key != "sampler.group_by_aspect"):
            continue
        try:
            put(settings, key, rule(value))
        except ValueError as error:
            raise UserError(f"{key}={_as_typed(value)} is not valid: it must be {error}.") from None


def _as_typed(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _check_combinations(settings: Settings) -> None:
    trainer, data, optimizer, model = (settings[k] for k in ("trainer", "data", "optimizer", "model"))
    ranks = int(os.environ.get("WORLD_SIZE", 0)) or trainer["processes"]
    if data["batch_size"] % (ranks * trainer["accumulate"]):
        raise UserError(
            f"data.batch_size={data['batch_size']} is the batch of a whole step, so it must be a multiple of "
            f"{ranks} rank(s) times trainer.accumulate={trainer['accumulate']}."
        )
    if is_shipped(optimizer) and optimizer.get("nesterov") and not optimizer.get("momentum"):
        optimizer["nesterov"] = False  # with no momentum the two updates are the same, and torch refuses one
    if is_shipped(optimizer) and optimizer.get("nesterov") and optimizer.get("dampening"):
        raise UserError("optimizer.dampening needs optimizer.nesterov=false.")
    if ranks > 1 and trainer["device"] not in ("auto", "cpu", "cuda"):
        raise UserError(f"Several ranks cannot share trainer.device={trainer['device']}. Use cuda or cpu.")
    if trainer["sync_bn"] and ranks > 1 and trainer["device"] == "cpu":
        raise UserError("trainer.sync_bn works on CUDA only. Set trainer.sync_bn=false.")
    if str(settings["monitor"]["metric"]).startswith("val_ema/") and not trainer["ema_decay"]:
        raise UserError(f"monitor.metric={settings['monitor']['metric']} needs trainer.ema_decay, such as 0.999.")
    if data["_target_"] in _NEEDS_ROOT and data["root"] is None:
        raise UserError("This data needs data.root=PATH, the place of your images.")
    if data["_target_"] == "runner.components.custom_data":
        for split in ("train", "val", "test"):
            if get(data, f"{split}._target_") is None and (split != "test" or data[split] is not None):
                raise UserError(f"data=custom needs data.{split} to be a node with a _target_ that builds a dataset.")
    if (
        "ssdlite" in str(model.get("name"))
        and data["batch_size"] == ranks * trainer["accumulate"]
        and trainer["freeze_bn"] == "none"
    ):
        raise UserError(
            "SSDLite's BatchNorm needs two images in a micro-batch. Raise data.batch_size, or set "
            "trainer.freeze_bn=stats."
        )
    if get(settings, "logger.tensorboard._target_") == "runner.components.TensorBoardLogger":
        extras.ensure("tensorboard", "tensorboard", "logger=tensorboard")


def _check_task(settings: Settings) -> None:
    task, model = settings["task"], settings["model"]
    detection = task["_target_"] == "runner.components.Detection"
    if settings["trainer"]["clip"]["mode"] == "auto":
        # A detector's first gradients are so large that an lr which suits its later ones diverges.
        settings["trainer"]["clip"]["mode"] = "norm" if detection else "none"
    if not is_shipped(task):
        return
    if detection != (settings["data"]["_target_"] in _DETECTION_DATA):
        raise UserError(
            "task=detection goes with data=coco or data=shapes, and task=classification with the other data."
        )
    if is_shipped(model) and detection != (model["_target_"] in _DETECTORS):
        fitting = [n for n, o in shipped.options("model").items() if detection == (o["_target_"] in _DETECTORS)]
        raise UserError(
            f"The model does not fit this data, which is for {'detection' if detection else 'classification'}. "
            f"Choose model= from: {', '.join(fitting)}."
        )
    metrics = r"loss|top1|top5"
    if detection:
        kind = str(model.get("detector") or model.get("name")) if is_shipped(model) else ""
        predicted = "segm" if kind.startswith("mask") else "keypoints" if kind.startswith("keypoint") else "bbox"
        if is_shipped(model) and task["iou_type"] not in (None, predicted):
            raise UserError(
                f"task.iou_type={task['iou_type']} does not fit a model that predicts {predicted}. Leave it null."
            )
        task["iou_type"] = task["iou_type"] or predicted
        metrics = rf"(bbox|{task['iou_type']})_(A[PR](50|75|s|m|l|1|10|100)?|AP/.+)"
    metric = settings["monitor"]["metric"]
    if metric and not re.fullmatch(rf"val(_ema)?/({metrics})", metric):
        examples = "val/bbox_AP, val/bbox_AP50" if detection else "val/top1, val/top5, val/loss"
        raise UserError(f"monitor.metric={metric} is not a metric of this task. It has {examples}.")


def _idle_keys(settings: Settings) -> dict[str, str]:
    """The keys that do nothing in this run, each with the reason."""
    trainer, data, task, scheduler = (settings[k] for k in ("trainer", "data", "task", "scheduler"))
    source = data["_target_"].rpartition(".")[2]
    alone = trainer["processes"] == 1 and "WORLD_SIZE" not in os.environ
    augmenting = "data.flip data.crop_padding data.min_crop_area data.scale_range"
    cases = [
        (trainer["max_steps"] is not None, "trainer.epochs", "while trainer.max_steps is set"),
        (
            trainer["clip"]["mode"] == "none",
            "trainer.clip.threshold trainer.clip.p",
            "with trainer.clip.mode=none",
        ),
        (trainer["clip"]["mode"] == "value", "trainer.clip.p", "with trainer.clip.mode=value"),
        (trainer["amp"] != "fp16", "trainer.initial_loss_scale", "without trainer.amp=fp16"),
        (trainer["sync_bn"] and alone, "trainer.sync_bn", "in a single process"),
        (
            scheduler["warmup_steps"] is not None,
            "scheduler.warmup_epochs scheduler.warmup_fraction",
            "while scheduler.warmup_steps is set",
        ),
        (
            scheduler["warmup_epochs"] is not None,
            "scheduler.warmup_fraction",
            "while scheduler.warmup_epochs is set",
        ),
        (
            settings["sampler"].get("subset_size") is not None,
            "sampler.subset_ratio",
            "while sampler.subset_size is set",
        ),
        (
            not task.get("mixup_alpha") and not task.get("cutmix_alpha"),
            "task.mixup_off_epoch",
            "without mixup or cutmix",
        ),
        (settings["optimizer"].get("momentum") == 0, "optimizer.nesterov", "with optimizer.momentum=0"),
        (
            settings["sampler"].get("group_by_aspect") and data["_target_"] not in _DETECTION_DATA,
            "sampler.group_by_aspect",
            "on images of one size",
        ),
        ("crop_padding" in data and data["workers"] != 0, "data.workers", "on data that lives in memory"),
        (
            source in ("digits", "shapes"),
            "data.root",
            f"with data={source}: choose data=image_folder, csv or coco for your own files",
        ),
        (
            source == "custom_data",
            "data.augment data.image_size data.val_fraction",
            "on custom datasets, which are used as they come",
        ),
        (data["augment"] == "none", augmenting, "with data.augment=none"),
    ]
    return {key: why for applies, keys, why in cases if applies for key in keys.split()}
