"""Before a sweep trains anything, holds every job in its folder against today's data, weight files and code."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from runner.config.changes import DATA_PATHS, Change, data_place
from runner.config.schema import Config
from runner.config.secrets import HIDDEN
from runner.config.targets import allow_imports_from
from runner.config.tree import Settings, flatten, get
from runner.config.trust import foreign_code
from runner.errors import UserError, some
from runner.jobs.staleness import Review, accept, has_result, review, stale_error
from runner.storage.directory import RunDirectory, find_runs, set_aside
from runner.storage.ingredients import Fingerprints
from runner.storage.own_code import forget_edited_modules
from runner.storage.records import Meta
from runner.storage.weight_files import same_weights
from runner.sweeping.plan import Plan, Point
from runner.terminal import command

log = logging.getLogger(__name__)


def settle_stale_jobs(plan: Plan, invocation: str, trust: bool) -> list[Path]:
    """Refuses the sweep if it has stale jobs, unless it was told what to do. Returns the jobs that were set aside."""
    forget_edited_modules()
    if any(any(foreign_code(point.config.settings)) for point in plan.samples):
        allow_imports_from(os.getcwd())
    config, jobs = plan.samples[0].config, _Reviewer(plan, invocation, trust).reviews()
    allows_edits = config.allow_changes and not config.redo_stale
    stale = {path: found for path, found in jobs.items() if found.data or (found.edits and not allows_edits)}
    names = [path.name for path in stale]
    if stale and not config.redo_stale:
        advice = "Add redo_stale=true to set those jobs aside and train them again. The other jobs are kept."
        if not any(found.data for found in stale.values()):
            advice += " If the edit cannot change a result, add allow_changes=true instead, which records that."
        advice += f"\nTo see the earlier result: {command('compare', plan.directory)}"
        heading = f"{len(stale)} of the {len(jobs)} job(s) in {plan.directory} are stale ({some(names, 3)})"
        raise stale_error(f"{heading}, so nothing was trained. Since they ran:", list(stale.values()), advice)
    for path, found in jobs.items():
        if path in stale:
            set_aside(path)
        else:
            accept(RunDirectory(path), found)
    if stale:
        log.info(f"{len(stale)} stale job(s) were set aside as NAME.old-TIME: {some(names)}.")
    return list(stale)


class _Reviewer:
    def __init__(self, plan: Plan, invocation: str, trust: bool) -> None:
        self._plan, self._invocation, self._trust = plan, invocation, trust
        self._typed_code = {place for point in plan.samples for place in _reader_code(point.config)}
        self._arms = plan.arms
        self._places = {data_place(point.config.settings) for point in plan.samples}

    def reviews(self) -> dict[Path, Review]:
        found = {}
        for path in find_runs([self._plan.directory], allow_none=True):
            run, saved = RunDirectory(path), None
            with suppress(UserError):  # A damaged job says so when it is run.
                if has_result(run):
                    saved, meta = run.settings(), run.meta()
            if saved:
                found[path] = self._review(run, saved, meta)
        return found

    def _review(self, run: RunDirectory, saved: Settings, meta: Meta) -> Review:
        config, arm = Config.of(saved), meta.sweep.arm if meta.sweep else ""
        if guide := self._guide(saved, arm, meta.choices):
            keys = [*self._moved_data(saved, arm, guide), *self._moved_weights(run, saved, guide)]
            config = config.with_values({key: get(guide.config.settings, key) for key in keys})
        found = review(run, config.settings, os.getcwd(), self._fingerprints(config, run))
        if replaced := found.recorded.earlier_data:  # It was continued on other data, which no fresh job has seen.
            change = Change("data fingerprint (train, in mid-run)", replaced[0], found.recorded.data.of("train"))
            found = replace(found, data=[*found.data, change])
        return found

    def _guide(self, saved: Settings, arm: str, choices: dict[str, str]) -> Point | None:
        """Returns the job of this command that says where a saved job's files lie today."""
        own_arm = self._arms.get(arm)
        for point in filter(None, [own_arm, *self._arms.values()]):
            same_options = all(point.choices.get(group) == choices.get(group) for group in ("data", "experiment"))
            if same_options and point.config.node("data")["_target_"] == saved["data"]["_target_"]:
                return point
        return own_arm

    def _moved_data(self, saved: Settings, arm: str, guide: Point) -> list[str]:
        """Returns the data keys that hold credentials, which are never saved, and the data's paths if it has moved."""
        keys = [key for key, value in flatten(saved["data"], "data.").items() if HIDDEN in str(value)]
        is_an_axis = any(f"{key}=" in f"{arm} {guide.arm}" for key in DATA_PATHS) and arm != guide.arm
        if data_place(saved) not in self._places and not is_an_axis:
            keys += [key for key in DATA_PATHS if key in flatten(saved)]
        return keys

    def _moved_weights(self, run: RunDirectory, saved: Settings, guide: Point) -> list[str]:
        """Returns the keys whose weight file is the saved job's, at a path that no arm has any longer."""
        same, arms = same_weights(run.ingredients(), guide.config.settings), self._arms.values()
        return [key for key in same if all(get(arm.config.settings, key) != get(saved, key) for arm in arms)]

    def _fingerprints(self, config: Config, run: RunDirectory) -> Fingerprints | None:
        from runner.jobs.job_data import todays_fingerprints  # A new sweep does not need torch yet.

        if not self._trust and not _reader_code(config) <= self._typed_code:
            log.warning(f"The data of {run.path.name} is not checked, because its own reader needs `resume --trust`.")
            return None
        return todays_fingerprints(config, self._invocation, run)


def _reader_code(config: Config) -> set[str]:
    """Returns what reading the data would run from outside the runner. A built-in reader builds no transforms."""
    return set(foreign_code({"data": config.node("data") | {"transforms": []}}))
