"""Sorts runs into arms, and names each by what tells it from the others."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from runner.config.changes import DATA_PATHS, RESOLVED, is_open
from runner.config.tree import call_text, get, under
from runner.errors import UserError
from runner.reports.runs import Record
from runner.status import Status

Parts = dict[str, str]  # an arm's value of each key or group that varies

# A label names these groups before single keys, because a group's option accounts for the keys that it sets.
_GROUPS = ("optimizer", "model", "data", "task", "sampler", "scheduler", "trainer")
# These keys follow from the other settings, so they do not tell arms apart.
_DERIVED = ("monitor.mode", "task.iou_type")


def label_of(parts: Parts) -> str:
    return " ".join(f"{name}={value}" for name, value in parts.items()) or "all runs"


def arms_of(records: Sequence[Record], by: Sequence[str] = (), ignore: Sequence[str] = ()) -> list[Parts]:
    """Returns the arm of each record.

    Two records share an arm exactly when they differ only in the seed, the fold, what tuning chose and the keys in
    `ignore`. With `by`, only those keys and groups count.
    """
    records = _comparable(records)
    # A user's reader may have a `fold` key of its own, which is then a setting like any other.
    own_folds = any(record.fold is None and record.settings.get("data.fold") is not None for record in records)
    repeats = ["seed"] if own_folds else ["seed", "data.fold"]
    keys = [key for key in varying_keys(records) if not under(key, *repeats, *_DERIVED, *ignore)]
    if by:
        known = {key for record in records for key in (*record.settings, *record.meta.get("choices", {}))}
        if unknown := [key for key in by if key not in known]:
            raise UserError(
                f"--by {unknown[0]}: the runs have no such setting. They differ in: {', '.join(keys) or 'nothing'}."
            )
    columns: dict[str, list[str]] = {}
    for name in by or _GROUPS:
        own = [key for key in keys if under(key, name)]
        options = _options(records, name, own)
        if by and not any(options):
            columns[name] = [_text(record.settings.get(name)) for record in records]
        elif by or (own and all(options) and len(set(options)) > 1 and _follows(options, _contents(records, own))):
            columns[name] = options
    if not by and "optimizer" in columns and "scheduler" in columns and _is_chosen_by_the_optimizer(records, columns):
        keys = [key for key in keys if not under(key, "scheduler")]
        del columns["scheduler"]
    if not by:
        for key in keys:
            shown = call_text if key == "data.transforms" else _text
            values, group = [shown(record.settings.get(key)) for record in records], columns.get(key.partition(".")[0])
            if group is None or not _follows(values, group):
                columns[key] = values
    return [{name: values[index] for name, values in columns.items()} for index in range(len(records))]


def varying_keys(records: Sequence[Record]) -> list[str]:
    keys = dict.fromkeys(key for record in records for key in record.settings)
    return [key for key in keys if any(record.settings.get(key) != records[0].settings.get(key) for record in records)]


def _comparable(records: Sequence[Record]) -> list[Record]:
    """Returns copies of the records, without the differences in settings that must not make separate arms."""
    resolved_run = next((record for record in records if "data" in record.meta), None)
    first_with: dict[str, Record] = {}
    weights_at: dict[tuple[str, str], Any] = {}
    # A tuned run that has no `untuned` entry lacks its arm's own lr_scale, which is the only key that was tuned.
    only_tuned = all(record.role in ("trial", "final") for record in records)
    only_tuned = only_tuned and not all("untuned" in record.sweep for record in records)
    result = []
    for record in records:
        settings = record.settings | record.sweep.get("untuned", {}) | ({"lr_scale": 1.0} if only_tuned else {})
        if resolved_run and "data" not in record.meta and record.status == Status.FAILED:
            # The run failed before it resolved its open values, so it borrows those of another run.
            settings |= {
                k: resolved_run.settings.get(k) for k, value in RESOLVED.items() if is_open(settings.get(k, ""), value)
            }
        if fingerprint := get(record.meta, "data.fingerprint"):  # Equal splits are the same data, whatever their path.
            twin = first_with.setdefault(str(fingerprint), record)
            ways = (*DATA_PATHS, "data.split_by", "data.group_copies", "data.drop_repeats")
            settings |= {key: twin.settings.get(key) for key in ways if key in settings}
        for sources in record.ingredients.accepted[:1]:  # Likewise, equal weight files are the same weights.
            for key, digest in sources.weights.items():
                settings[key] = weights_at.setdefault((key, digest), record.settings.get(key))
        result.append(replace(record, settings=settings))
    places = [_text([record.settings.get(key) for key in DATA_PATHS]) for record in result]
    if _follows([_text(record.settings.get("data.split_by")) for record in result], places):
        result = [replace(r, settings={k: v for k, v in r.settings.items() if k != "data.split_by"}) for r in result]
    return result


def _options(records: Sequence[Record], group: str, keys: list[str]) -> list[str]:
    """Returns each run's option of the group. A run that records none takes that of a run with equal settings."""
    contents, options = _contents(records, keys), [record.meta.get("choices", {}).get(group) for record in records]
    known = {content: option for content, option in zip(contents, options, strict=True) if option}
    return [str(option or known.get(content, "")) for content, option in zip(contents, options, strict=True)]


def _contents(records: Sequence[Record], keys: list[str]) -> list[str]:
    """Returns each run's values of the keys, as one string for each run."""
    return [_text([record.settings.get(key) for key in keys]) for record in records]


def _follows(values: Sequence[str], causes: Sequence[str]) -> bool:
    """Returns whether `causes` determine `values`, so that equal causes always go with equal values.

    For example, a group's option does not follow from the settings if two options give the same settings.
    """
    return len(set(zip(causes, values, strict=True))) == len(set(causes))


def _is_chosen_by_the_optimizer(records: Sequence[Record], columns: dict[str, list[str]]) -> bool:
    """Returns whether the scheduler varies only because an optimizer chooses it, as optimizer=schedule_free does."""
    keys = [key for key in varying_keys(records) if under(key, "scheduler")]
    swept = any("scheduler=" in record.sweep.get("arm", "scheduler=") for record in records)
    return not swept and _follows(_contents(records, keys), columns["optimizer"])


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
