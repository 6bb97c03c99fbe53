"""Says what a run's config and summary hold on W&B besides its settings and metrics."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.catalog import keys_with
from runner.config.changes import DATA_PATHS, significant
from runner.config.keys import Trait
from runner.config.secrets import redact_argument
from runner.config.tree import Settings, get, put, under
from runner.metrics import is_finite
from runner.status import Status
from runner.storage.directory import RunDirectory, load_sweep
from runner.storage.records import Meta, Summary

_LR_KEYS = ("lr_scale", "optimizer", "scheduler", "param_groups")


@dataclass(frozen=True)
class Labels:
    """What a sweep's workspace reads from a run. The sweep may change it after the run has ended."""

    config: dict[str, Any]
    summary: dict[str, Any]

    @classmethod
    def of(
        cls, meta: Meta, status: str, score: float | None, conditions: Sequence[str], arm: str | None = None
    ) -> "Labels":
        """`arm` names the runs that may share a mean, where the sweep's own name for the arm does not."""
        scores = {"score": score} | ({"cut_score": meta.cut.value} if meta.cut else {})
        former = meta.wandb.axes if meta.wandb else []
        summary: dict[str, float | None] = {f"{name}/{condition}": None for name in scores for condition in former}
        summary |= {f"{name}/{condition}": value for name, value in scores.items() for condition in conditions}
        config = {}
        if place := meta.sweep:
            series = f"{arm or place.arm} (tuning)" if place.role == "trial" else arm or place.arm
            config = {"arm": _redacted(place.arm), "role": place.role, "series": _redacted(series)}
        return cls(config, {"status": str(status), **scores, **summary})

    @classmethod
    def alone(cls, run: RunDirectory, status: str) -> "Labels":
        """Returns the labels as far as the run itself knows them."""
        score = _own_score(run.settings(), run.summary()) if status == Status.FINISHED else None
        return cls.of(run.meta(), status, score, own_conditions(run))

    @property
    def digest(self) -> str:
        return digest_of([self.config, self.summary])


def digest_of(value: object, length: int = 16) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def config_of(run: RunDirectory) -> dict[str, Any]:
    """Returns the run's whole config on W&B."""
    settings, meta = run.settings(), run.meta()
    resolved: Settings = {}
    for key in meta.resolved:  # The reasons stay here, since they may quote the data.
        put(resolved, key, get(settings, key))
    config = settings | {"choices": meta.choices, "resolved": resolved, "lr": peak_lr(run)}
    if origin := meta.origin:
        parent = origin.run.replace("\\", "/").rpartition("/")[2]
        config["fork"] = {"parent": parent, "parent_id": origin.wandb, "step": origin.step}
    return config | Labels.of(meta, Status.RUNNING, None, []).config


def peak_lr(run: RunDirectory) -> float | None:
    """Returns the default group's highest lr under the present settings.

    The rows may miss the peak's step. So they count only where the settings cannot tell, or are exceeded.
    """
    settings, meta = run.settings(), run.meta()
    since = max((change.step for change in meta.changes if change.key.startswith(_LR_KEYS)), default=0)
    rows = [row for row in run.history.rows() if row["step"] > since]
    names = {name for row in rows for name in row if name.startswith("lr/")}
    names = names & {"lr/default"} or names
    logged = [row[name] for row in rows for name in names if is_finite(row.get(name))]
    own = get(settings, "optimizer.lr")
    planned = [own * settings["lr_scale"]] if is_finite(own) else []
    peaks_at_one = "_target_" not in settings["scheduler"]
    peak = max(planned + logged if peaks_at_one else logged or planned, default=None)
    return None if peak is None else float(f"{peak:.10g}")


def conditions_of(settings: Settings, meta: Meta, across: Sequence[str]) -> list[str]:
    """Returns short names for what a sweep's job has in common with others, from the loosest to the strictest.

    A chart on W&B cannot choose its runs, but it leaves out those that lack one of its keys. So a job repeats its step
    and its score under each of these names, and a block's charts use the name that only that block's jobs have.
    `settings` are flat, and `across` lists the keys that the sweep treats as conditions.
    """
    if not (meta.sweep and meta.data):
        return []
    shared = [meta.sweep.role == "trial", meta.data.pool or meta.data.fingerprint.get("val")]
    names, lengths = list[str](), [key for key in keys_with(Trait.BUDGET) if under(key, "trainer")]
    for keys in (across, lengths, ("data._target_", *DATA_PATHS)):
        shared += [meta.choices.get(key, settings.get(key)) for key in keys]
        names.append(digest_of([len(names), shared], 8))
    return names


def keys_across(folder: Path) -> list[str]:
    """Returns the keys that the sweep in this folder treats as conditions."""
    sweep = load_sweep(folder)
    return sweep.rounds.across if sweep and sweep.rounds and sweep.rounds.across else []


def own_conditions(run: RunDirectory) -> list[str]:
    meta = run.meta()
    return conditions_of(significant(run.settings()), meta, keys_across(run.path.parent) if meta.sweep else [])


def _own_score(settings: Settings, summary: Summary) -> float | None:
    """Returns a finished run's score as a verdict on it alone would take it."""
    if not (best := summary.best):
        return None
    if get(settings, "monitor.patience"):
        return best.value
    metric = get(settings, "monitor.metric")
    scores = [summary.metrics.get(name) for name in (metric, metric.replace("val/", "val_ema/", 1))]
    better = max if get(settings, "monitor.mode") == "max" else min
    return better(filter(is_finite, scores), default=None)


def _redacted(arm: str) -> str:
    return " ".join(map(redact_argument, arm.split(" ")))
