"""Keeps a sweep's W&B workspace, and the labels of its runs there, in step with the sweep's folder."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from runner.config.tree import Settings, get
from runner.errors import RunError, UserError
from runner.loggers import wandb_client
from runner.loggers.wandb_client import Patience, Server
from runner.loggers.wandb_identity import identity_of, is_copy
from runner.loggers.wandb_labels import Labels, conditions_of, keys_across, peak_lr
from runner.loggers.wandb_sweep import UNREACHABLE_MARK, SweepOnWandb, editing_sweep, read_sweep
from runner.loggers.wandb_upload import relabel
from runner.loggers.wandb_view import Selection, open_view, save_view
from runner.reports.comparison import Comparison, compare_runs
from runner.reports.runs import RunResult, load_runs
from runner.status import ENDED
from runner.storage.directory import SWEEP_FILE, RunDirectory
from runner.storage.occupancy import occupant
from runner.storage.records import WandbRun
from runner.terminal import command, say

log = logging.getLogger(__name__)

_SECONDS_AN_UPDATE = 15  # that a sweep waits for the server
_SECONDS_FOR_A_COMMAND = 1800
_SECONDS_BETWEEN_UPDATES = 30


class LiveDashboard:
    """The workspace of a sweep that is running. `settings` are those of one of its jobs. No method raises."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._options = folder, get(settings, "logger.wandb") or {}
        self._is_on: bool | None = None  # It is None until the sweep has something to show.

    def before_jobs(self, is_a_round: bool) -> None:
        if self._is_on is None:
            if self._turn_on() and (url := _attempt(self._folder)):
                log.info(f"Dashboard: {url}")
        elif self._is_on:
            refresh_dashboard(self._folder, at_once=is_a_round)

    def conclude(self) -> None:
        """Saves the last verdict. An earlier failure gets this one more try."""
        if not (self._turn_on() if self._is_on is None else self._is_on):
            return
        sync = command("sync", self._folder)
        if (self._folder / UNREACHABLE_MARK).exists() and not wandb_client.reachable():
            log.warning(f"The dashboard is out of date, because W&B has stopped answering. To complete it: {sync}")
        elif url := _attempt(self._folder):
            say(f"Dashboard: {url}")
            if lacking := sum(not _is_whole(run) for run in load_runs([self._folder]) if run.status in ENDED):
                log.warning(f"It lacks all or part of {lacking} run(s). To complete it: {sync}")

    def _turn_on(self) -> bool:
        self._is_on = False
        try:
            is_wanted = self._options.get("dashboard") and self._is_online()
            if is_wanted or read_sweep(self._folder):
                with editing_sweep(self._folder) as sweep:
                    sweep.due = None
                    if is_wanted:
                        planned = identity_of(None, self._options, "", self._folder.name, None)
                        sweep.entity, sweep.project = planned.entity, planned.project
                        sweep.group, self._is_on = wandb_client.group_of(planned), True
        except Exception as error:
            _warn(self._folder, error)
        return self._is_on

    def _is_online(self) -> bool:
        if wandb_client.forbidding_variable() or wandb_client.chosen_mode(self._options["mode"]) != "online":
            return False
        if not wandb_client.logged_in():
            return False
        if not wandb_client.reachable():
            (self._folder / UNREACHABLE_MARK).touch()  # The jobs need not find that out again, and they say it.
            return False
        return True


def refresh_dashboard(folder: Path, at_once: bool = False) -> None:
    """Updates the workspace of a running sweep if that is due. Any of the sweep's processes may call it."""
    sweep = read_sweep(folder)
    is_due = sweep and sweep.due is not None and (at_once or time.time() >= sweep.due)
    if is_due and not (folder / UNREACHABLE_MARK).exists():
        _attempt(folder)


def save_dashboard(folder: Path) -> str:
    """Saves the workspace of a sweep whose runs are on W&B, and returns its address."""
    runs = load_runs([folder])
    if not any(map(_uploaded, runs)):
        raise UserError(f"No run of {folder} is on W&B yet. Upload them first: {command('sync', folder)}")
    if missing := sum(bool(run.settings) and not _uploaded(run) for run in runs):
        log.warning(f"{missing} run(s) are not on W&B yet. To upload them: {command('sync', folder)}")
    wandb_client.require_server()
    try:
        with editing_sweep(folder) as sweep:
            return _update(folder, runs, sweep, Server(Patience(_SECONDS_FOR_A_COMMAND), 30))
    except Exception as error:
        raise RunError(f"W&B did not save the workspace: {_reason(error)}") from error


def save_synced_dashboards(synced: Sequence[Path]) -> None:
    """Saves the workspace of each sweep that these runs belong to, if they ask for one."""
    for folder, job in {path.parent: path for path in synced}.items():
        if (folder / SWEEP_FILE).is_file():
            try:
                if get(RunDirectory(job).settings(), "logger.wandb.dashboard", True):
                    say(f"Dashboard: {save_dashboard(folder)}")
            except (UserError, RunError) as error:
                _warn(folder, error.__cause__ or error)


def _attempt(folder: Path) -> str | None:
    """Returns the workspace's address. After a failure, no job tries again."""
    start = time.monotonic()
    try:
        with editing_sweep(folder, seconds=0) as sweep:
            sweep.due, runs = None, load_runs([folder])
            if all(run.settings and run.status in ENDED and not _uploaded(run) for run in runs):
                return None
            url = _update(folder, runs, sweep, Server(Patience(_SECONDS_AN_UPDATE), _SECONDS_AN_UPDATE))
            # Reading a large sweep takes long, and must stay a small part of its time.
            sweep.due = time.time() + max(_SECONDS_BETWEEN_UPDATES, 20 * (time.monotonic() - start))
            return url
    except Timeout:  # Another job is at it.
        return None
    except Exception as error:
        _warn(folder, error)
        return None


def _warn(folder: Path, error: BaseException) -> None:
    log.warning(f"W&B did not save the dashboard ({_reason(error)}). To try again: {command('dashboard', folder)}")


def _reason(error: BaseException) -> str:
    return " ".join(str(error).split())[:200] or "no answer in time"


def _update(folder: Path, runs: list[RunResult], sweep: SweepOnWandb, server: Server) -> str:
    from runner.reports import workspace

    if places := Counter((copy.entity, copy.project) for copy in map(_uploaded, runs) if copy):
        (sweep.entity, sweep.project), _ = places.most_common(1)[0]
    sweep.entity = sweep.entity or server.call(lambda api: api.default_entity)
    view = open_view(server, sweep)

    copies = {
        run.path: copy
        for run in runs
        if (copy := _uploaded(run)) and (copy.entity, copy.project) == (sweep.entity, sweep.project)
    }
    comparison, notes = _compared(runs)
    if missing := sum(run.path not in copies or not _is_whole(run) for run in runs if run.status in ENDED):
        notes.append(f"The charts lack all or part of {missing} run(s). The command sync uploads them.")
    if occupant(folder) == "sweep":
        labelling = _label_jobs(folder, runs, comparison, copies, sweep.id, server)
    else:
        labelling = _label_collection(comparison, copies, sweep.id, server)
    if labelling.left:
        notes.append(f"The labels of {labelling.left} run(s) are out of date here. The command dashboard mends that.")
    layout = workspace.Layout(runs, comparison, labelling.conditions, labelling.key, labelling.score, notes)
    spec = layout.spec(_selection(folder, runs, copies, sweep))
    return save_view(server, sweep, view, workspace.title_of(folder), spec)


def _uploaded(run: RunResult) -> WandbRun | None:
    return run.meta.wandb if run.meta.wandb and run.meta.wandb.uploaded else None


def _is_whole(run: RunResult) -> bool:
    return bool(run.meta.wandb and run.meta.wandb.uploaded and run.meta.wandb.uploaded.clean)


def _compared(runs: list[RunResult]) -> tuple[Comparison | None, list[str]]:
    """Returns the comparison, or else why there is none."""
    if not any(run.meta.data for run in runs):
        return None, ["No run has ended yet. The verdict will stand here."]
    try:
        return compare_runs(runs), []
    except UserError as error:
        return None, [str(error)]


@dataclass(frozen=True)
class _Judged:
    """What a comparison says of one run."""

    run: RunResult
    block: int
    arm: str  # with its block
    score: float | None


@dataclass(frozen=True)
class _Labelling:
    """The keys under which the runs on the server now hold what the charts need."""

    conditions: dict[Path, list[str]]
    key: str
    score: str
    left: int  # how many runs could not be given them


def _judged(comparison: Comparison | None) -> Iterator[_Judged]:
    for number, block in enumerate(comparison.blocks if comparison else []):
        measure = block.measure
        for arm in block.arms:
            name, averaged = f"{block.workload} {block.budget_label} {arm.label}", measure.prefers_average(arm.runs)
            for run in arm.runs + arm.trials:
                own = measure.of(run, measure.prefers_average([run]) if run.is_trial else averaged)
                score = measure.worst if measure.has_diverged(run) else own
                yield _Judged(run, number, " ".join(name.split()), score)


def _label_jobs(
    folder: Path,
    runs: list[RunResult],
    comparison: Comparison | None,
    copies: dict[Path, WandbRun],
    sweep_id: str,
    server: Server,
) -> _Labelling:
    """A sweep's jobs label themselves. They take the verdict's names only if the sweep's own would mix two arms."""
    across, judged = keys_across(folder), list(_judged(comparison))
    conditions = {run.path: conditions_of(run.settings, run.meta, across) for run in runs if run.path in copies}
    pairs = {(one.run.sweep.arm, one.arm) for one in judged if not one.run.is_trial}
    names_tell = len(pairs) == len({swept for swept, _ in pairs}) == len({arm for _, arm in pairs})
    labels = {
        run.path: Labels.of(run.meta, run.status, one.score, conditions[run.path], None if names_tell else one.arm)
        for one in judged
        if (run := one.run).path in copies and run.status in ENDED
    }
    key = "arm" if names_tell and not any(run.is_trial for run in runs) else "series"
    return _Labelling(conditions, key, "score", _relabel(labels, copies, sweep_id, server))


def _label_collection(
    comparison: Comparison | None, copies: dict[Path, WandbRun], own_id: str, server: Server
) -> _Labelling:
    """The runs of a folder that is no sweep may be in other workspaces too, so this one adds keys of its own."""
    key, score, conditions, left = f"arm_{own_id}", f"score_{own_id}", dict[Path, list[str]](), 0
    for one in _judged(comparison):
        run = one.run
        if run.path not in copies:
            continue
        arm, block = (f"{one.arm} (tuning)", f"{one.block}t") if run.is_trial else (one.arm, str(one.block))
        conditions[run.path] = [block]
        if held := server.held(copies[run.path]):
            former = {name: None for name in held.summary if name.startswith(score)}
            config = {key: arm, "lr": peak_lr(RunDirectory(run.path))}
            server.relabel(held, config, former | {score: one.score, f"{score}/{block}": one.score})
        else:
            left += 1
    return _Labelling(conditions, key, score, left)


def _relabel(wanted: dict[Path, Labels], copies: dict[Path, WandbRun], sweep_id: str, server: Server) -> int:
    """Mends the labels that have changed since the runs ended, in half of the time. Returns how many are left."""
    reserve, left = server.patience.left / 2, 0
    for path, labels in wanted.items():
        copy = copies[path]
        is_done = copy.member_of == sweep_id and copy.uploaded and copy.uploaded.labels == labels.digest
        if is_done or copy.member_of not in (None, sweep_id) or is_copy(copy, path):
            continue
        left += 1
        if server.patience.left > reserve:
            with suppress(Exception):  # The workspace matters more, and it says what is left.
                relabel(RunDirectory(path), copy, labels, sweep_id, server)
                left -= 1
    return left


def _selection(folder: Path, runs: list[RunResult], copies: dict[Path, WandbRun], sweep: SweepOnWandb) -> Selection:
    groups = set(map(wandb_client.group_of, copies.values()))
    if any(run.status not in ENDED and run.path not in copies for run in runs) and sweep.group:
        groups.add(sweep.group)
    known = {*sweep.runs, *(copy.id for copy in copies.values())}
    for file in folder.glob("*/meta.json"):  # These include superseded jobs, and those that were set aside.
        with suppress(UserError):
            if copy := RunDirectory(file.parent, read_only=True).meta().wandb:
                known |= {*copy.replaces, *([copy.id] if copy.uploaded and copy.member_of == sweep.id else [])}
    sweep.runs = sorted(known)
    borrowed = [copy.id for copy in copies.values() if copy.member_of != sweep.id]
    outdated = known - {run.meta.wandb.id for run in runs if run.meta.wandb}
    return Selection([] if None in groups else sorted(map(str, groups)), sweep.id, sorted(borrowed), sorted(outdated))
