"""The runs to compare, and what tells them apart."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.changes import DATA_PATHS, significant
from runner.config.tree import Settings, under
from runner.errors import UserError
from runner.storage.directory import SWEEP_FILE, RunDirectory, find_runs, read_sweep

# Groups first, because a group's option accounts for the keys that it sets.
_GROUPS = ("optimizer", "model", "data", "task", "sampler", "scheduler", "trainer")
# The other settings follow from these.
_DERIVED = ("monitor.mode", "task.iou_type")


@dataclass(frozen=True)
class Record:
    path: Path
    status: str  # the summary's; or pending or failed for a job that never started
    settings: Settings  # flat, and only those that define the experiment
    meta: dict[str, Any]
    summary: dict[str, Any]
    role: str = "run"  # a trial only chooses its arm's lr; run and final count

    @property
    def seed(self) -> int:
        return self.settings.get("seed", 0)


def load_records(folders: Sequence[Path]) -> list[Record]:
    records, sweeps = [], {}
    for folder in folders:
        if (folder / SWEEP_FILE).is_file():
            sweeps[folder] = read_sweep(folder)["jobs"]
    for path in find_runs(folders, allow_none=bool(sweeps)):
        if path.parent not in sweeps:
            sweeps[path.parent] = read_sweep(path.parent).get("jobs", {})
        job, run = sweeps[path.parent].get(path.name, {}), RunDirectory(path)
        try:
            summary = run.summary()
            # It failed before it could say so.
            if job.get("error") and summary["status"] not in ("finished", "diverged"):
                summary |= {"status": "failed", "error": job["error"]}
            records.append(
                Record(
                    path, summary["status"], significant(run.settings()), run.meta(), summary, job.get("role", "run")
                )
            )
        except UserError as error:
            records.append(Record(path, "failed", {}, {}, {"error": str(error)}))
    seen = {record.path for record in records}
    for folder, jobs in sweeps.items():
        for name, job in jobs.items() if any(folder.is_relative_to(given) for given in folders) else ():
            if folder / name not in seen and job["role"] != "superseded":
                records.append(
                    Record(
                        folder / name,
                        "failed" if job.get("error") else "pending",
                        {},
                        {},
                        {"error": job.get("error")},
                        job["role"],
                    )
                )
    return [record for record in records if record.role != "superseded"]


def describe_arms(records: Sequence[Record], by: Sequence[str] = (), ignore: Sequence[str] = ()) -> list[str]:
    """Each record's arm: a label that two records share exactly when they differ in nothing but the seed.

    With `by`, only those keys and groups count.
    """
    keys = [key for key in varying_keys(records) if not under(key, "seed", *_DERIVED, *ignore)]
    fingerprints = [str(record.meta["data"].get("fingerprint")) for record in records if "data" in record.meta]
    if len(fingerprints) == len(records) and len(set(fingerprints)) == 1:  # the same splits, however they were reached
        keys = [key for key in keys if key not in (*DATA_PATHS, "data.split_by")]
    if by:
        known = {key for record in records for key in (*record.settings, *record.meta.get("choices", {}))}
        if unknown := [key for key in by if key not in known]:
            raise UserError(
                f"--by {unknown[0]}: the runs have no such setting. They differ in: {', '.join(keys) or 'nothing'}."
            )
    parts: dict[str, list[str]] = {}
    for name in by or _GROUPS:
        options = [record.meta.get("choices", {}).get(name) for record in records]
        own = [key for key in keys if under(key, name)]
        if by and not any(options):
            parts[name] = [_text(record.settings.get(name)) for record in records]
        elif by or (own and all(options) and len(set(options)) > 1 and _decides(records, own, options)):
            parts[name] = [str(option) for option in options]
    for key in () if by else keys:
        values = [_text(record.settings.get(key)) for record in records]
        group = parts.get(key.partition(".")[0])
        if group is None or len(set(zip(group, values, strict=True))) > len(set(group)):
            parts[key] = values
    return [
        " ".join(f"{name}={values[index]}" for name, values in parts.items()) or "all runs"
        for index in range(len(records))
    ]


def _decides(records: Sequence[Record], keys: list[str], options: list[str]) -> bool:
    """False if one configuration was reached by two spellings, such as trainer=bf16 and trainer.amp=bf16."""
    spellings: dict[str, str] = {}
    contents = (_text([record.settings.get(key) for key in keys]) for record in records)
    return all(
        spellings.setdefault(content, option) == option for content, option in zip(contents, options, strict=True)
    )


def varying_keys(records: Sequence[Record]) -> list[str]:
    keys = dict.fromkeys(key for record in records for key in record.settings)
    return [key for key in keys if any(record.settings.get(key) != records[0].settings.get(key) for record in records)]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
