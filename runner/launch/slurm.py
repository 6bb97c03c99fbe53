"""Makes the tasks of a Slurm step the ranks of one run, and lets a requeued job find its run again."""

import hashlib
import itertools
import json
import logging
import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from runner.config.secrets import redact_argument
from runner.errors import UserError
from runner.seeds import derive
from runner.storage.occupancy import SWEEP_FILE
from runner.storage.records import Meta, Sweep, read_record

log = logging.getLogger(__name__)

_MEETING_SECONDS = 120
_APART = "RUNNER_TASK_APART"  # It is set once a task trains alone, and the processes that it starts inherit it.
_meetings = itertools.count()


@dataclass(frozen=True)
class _Task:
    rank: int
    count: int
    host: str  # of task 0
    port: int


@contextmanager
def tasks_as_ranks(work: Callable[[], object]) -> Iterator[None]:
    """Sets torchrun's variables for the block, if this is one of several tasks that were all given the same `work`.

    Tasks with work of their own, such as a seed each, stay separate runs, and never wait for each other again.
    """
    task = _this_task()
    nodes = task and _nodes_if_together(task, work())
    if not (task and nodes):
        if "SLURM_STEP_NUM_TASKS" in os.environ and (task or os.environ.get("WORLD_SIZE") == "1"):
            os.environ[_APART] = os.environ.get("SLURM_PROCID", "0")
        yield
        return
    variables = {
        "WORLD_SIZE": task.count,
        "RANK": task.rank,
        "LOCAL_WORLD_SIZE": nodes.count(platform.node()),
        "LOCAL_RANK": nodes[: task.rank].count(platform.node()),
        "MASTER_ADDR": task.host,
        "MASTER_PORT": task.port,
    }
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update({name: str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _this_task() -> _Task | None:
    env = os.environ
    if env.keys() & {"WORLD_SIZE", _APART, "SLURM_PTY_PORT"}:  # torchrun has set the ranks, or --pty runs one task.
        return None
    if "SUBMITIT_LOCAL_JOB_ID" in env:  # This is submitit's stand-in for Slurm.
        rank, count = env["SUBMITIT_LOCAL_GLOBALID"], env["SUBMITIT_LOCAL_NTASKS"]
        step, host = env["SUBMITIT_LOCAL_JOB_ID"], "127.0.0.1"
    elif "SLURM_STEP_NUM_TASKS" in env:  # A batch script has SLURM_NTASKS too, but is one process.
        rank, count = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
        step = f"{env['SLURM_JOB_ID']}.{env.get('SLURM_STEP_ID')}.{env.get('SLURM_RESTART_COUNT')}"
        host = "127.0.0.1" if env.get("SLURM_STEP_NUM_NODES") == "1" else first_node(env["SLURM_STEP_NODELIST"])
    else:
        return None
    port = int(env.get("MASTER_PORT") or 15000 + derive(step) % 15000)  # Linux hands out only higher ports itself.
    return _Task(int(rank), int(count), env.get("MASTER_ADDR") or host, port) if int(count) > 1 else None


def first_node(nodes: str) -> str:
    """Returns the first node of a list such as gpu[07-09,12],big3."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _nodes_if_together(task: _Task, work: object) -> list[str]:
    """Returns each task's node, in order, if all come with the same work."""
    import torch.distributed as dist

    meeting = f"meeting {next(_meetings)}"
    if task.rank == 0:
        log.info(f"Waiting for the other {task.count - 1} task(s) of this step.")
    try:
        store = _store(task)
        store.set(f"{meeting}/{task.rank}", json.dumps([_hashed(work), platform.node()]))
        brought = [json.loads(store.get(f"{meeting}/{rank}")) for rank in range(task.count)]
        if task.rank:
            store.set(f"{meeting}/{task.rank}/heard", "")
        else:  # The store ends with this process, which may be soon.
            store.wait([f"{meeting}/{rank}/heard" for rank in range(1, task.count)])
    except dist.DistError as error:
        log.warning(
            f"Task {task.rank} of {task.count} did not meet the others at {task.host}:{task.port} "
            f"({str(error).splitlines()[0]}), so it trains alone. MASTER_ADDR and MASTER_PORT choose another place, "
            "and WORLD_SIZE=1 spares the wait."
        )
        return []
    if len({theirs for theirs, _ in brought}) == 1:
        return [node for _, node in brought]
    if task.rank == 0:
        log.info(f"The {task.count} tasks have different settings, so each trains a run of its own.")
    return []


@cache
def _store(task: _Task) -> Any:
    """Returns the store at which the tasks meet. The ranks' own rendezvous then shares its port."""
    from torch.distributed import TCPStore

    return TCPStore(
        task.host, task.port, task.count, task.rank == 0, timedelta(seconds=_MEETING_SECONDS), multi_tenant=True
    )


def command_token(arguments: Sequence[str]) -> str | None:
    """Names this command within this Slurm job, and its task if that trains alone. A run or sweep records it."""
    return _token(arguments, os.environ.get(_APART))


def _token(arguments: Sequence[str], task: str | None) -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    return job and "/".join(filter(None, [job, _hashed([redact_argument(argument) for argument in arguments]), task]))


def is_requeued() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def started_by(arguments: Sequence[str], folder: Path) -> bool:
    """Returns whether this command of this job made the folder's run or sweep, before the job was requeued."""
    with suppress(UserError, OSError):
        sweep = read_record(folder / SWEEP_FILE, Sweep)
        record = sweep.command if sweep else read_record(folder / "meta.json", Meta)
        tokens = {_token(arguments, task) for task in (None, os.environ.get("SLURM_PROCID"))}
        return bool(record and record.slurm and record.slurm in tokens)
    return False


def _hashed(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]
