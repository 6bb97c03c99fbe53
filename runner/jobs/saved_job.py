"""Turns a run's directory back into a job."""

import os
from collections.abc import Sequence
from pathlib import Path

from runner.config.builtin import GROUPS
from runner.config.overrides import key_of
from runner.config.saved import reopen, require_secrets
from runner.config.targets import allow_saved_imports
from runner.errors import UserError
from runner.jobs.job import Job, Membership
from runner.storage.directory import SWEEP_FILE, RunDirectory


def job_to_resume(path: Path, overrides: Sequence[str], trust: bool, config_dirs: Sequence[str] = ()) -> Job:
    run = RunDirectory(path)
    if not run.holds_run():
        raise UserError(f"{path} holds no run or sweep to resume.")
    meta, saved = run.meta(), run.settings()
    if not trust:
        refuse_links(path)
    else:
        allow_saved_imports(meta.get("cwd"))
    if isinstance(saved.get("trainer"), dict):
        saved["trainer"]["threads"] = None  # the saved count is taken again unless the ranks change
    config, warnings = reopen(saved, overrides, trust=trust, origin=path, config_dirs=config_dirs)
    require_secrets(config.settings, "model", "data", "task", "optimizer", "sampler", "logger")
    if any(key_of(line) in ("name", "output_root") for line in overrides):
        raise UserError(
            "resume continues the run where it is, so name and output_root cannot be set. Move the folder instead."
        )
    sweep = None
    if "sweep" in meta and (path.parent / SWEEP_FILE).is_file():
        place = {key: value for key, value in meta["sweep"].items() if key in ("arm", "role", "untuned", "rounds")}
        sweep = Membership(path.parent, invocation=os.urandom(8).hex(), **place)
    chosen = {key_of(line): line.partition("=")[2] for line in overrides if key_of(line) in GROUPS}
    return Job(config, path, meta.get("choices", {}) | chosen, ["resume", str(path), *overrides], warnings, sweep)


def refuse_links(path: Path) -> None:
    """A link in a stranger's run could turn its log into a write to any file of yours."""
    links = [f"{entry} is a link" for entry in path.iterdir() if entry.is_symlink()]
    if links:
        raise UserError(f"{links[0]}, so the run could write outside its folder. If you made it, add --trust.")
