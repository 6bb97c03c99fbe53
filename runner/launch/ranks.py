"""Calls a function in several local ranks, which torch's elastic launcher starts."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from runner.errors import Interrupted, RunError, UserError, explained
from runner.signals import handling
from runner.terminal import logging_to_terminal

T = TypeVar("T")

_RANK_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from runner import machine; machine.exit_with_parent(int(sys.argv[2])); machine.collect_garbage_seldom(); "
    "from runner.launch.ranks import serve; serve(sys.argv[1])"
)


def is_rank() -> bool:
    """Returns whether this process is one of several ranks, as under torchrun."""
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def launcher_folder() -> Path | None:
    """Returns the log folder of this node's launcher, which outlasts every restart of the ranks."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    in_attempt = len(error_file.parents) > 2 and error_file.parents[1].name.startswith("attempt_")
    return error_file.parents[2] if in_attempt else None


def call_in_ranks(function: Callable[[], T], count: int) -> T:
    """Returns what the function returns in rank 0, or raises the first failure of any rank. It is sent by pickle."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # The ranks' own errors say more.
    with tempfile.TemporaryDirectory(prefix="runner-ranks-") as name, handling(relay := _Relay(Path(name))):
        folder = Path(name)
        (folder / "function").write_bytes(pickle.dumps(function))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            logs_specs=DefaultLogsSpecs(log_dir=str(folder / "logs")),
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
        )
        paths = [str(Path(__file__).parents[2]), *filter(None, sys.path)]
        failures: list[BaseException] = []

        def supervise() -> None:
            try:
                elastic_launch(config, sys.executable)("-P", "-c", _RANK_PROGRAM, name, str(os.getpid()), *paths)
            except BaseException as error:
                failures.append(error)

        # Off the main thread the launcher installs no signal handlers. Its own would kill the ranks
        # after thirty seconds, saved or not.
        thread = threading.Thread(target=supervise, daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(0.1)
        if not failures:
            return pickle.loads((folder / "result").read_bytes())
        if not isinstance(failures[0], ChildFailedError):
            raise failures[0]
        raise _first_failure(folder, failures[0], relay.last_signal)


def serve(folder_name: str) -> None:
    """Runs in each rank that `call_in_ranks` has started."""
    folder, rank = Path(folder_name), os.environ["RANK"]
    (folder / f"pid-{os.getpid()}").touch()
    if (folder / "signal").exists():
        sys.exit(1)
    try:
        with logging_to_terminal():
            result = pickle.loads((folder / "function").read_bytes())()
    except KeyboardInterrupt:
        sys.exit(1)
    except Exception as raised:
        error = explained(raised)
        if not isinstance(error, UserError | RunError):
            error = RunError(f"Rank {rank} failed:\n{traceback.format_exc()}")
        (folder / f"error-{rank}").write_bytes(pickle.dumps(error))
        sys.exit(1)
    if is_first_rank():
        (folder / "result").write_bytes(pickle.dumps(result))


def _first_failure(folder: Path, failed: Any, stop_signal: int) -> BaseException:
    """Returns the cause, and not the lost connections that the other ranks then report."""
    errors = sorted(folder.glob("error-*"), key=lambda file: file.stat().st_mtime_ns)
    if stop_signal and not errors:  # It came before the ranks were ready for it.
        return Interrupted(stop_signal)
    killed = [
        (rank, failure.signal_name())
        for rank, failure in failed.failures.items()
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM
    ]
    # The launcher itself kills a rank that is still busy thirty seconds after another has failed.
    if errors and (not killed or time.time() - errors[0].stat().st_mtime > 25):
        return pickle.loads(errors[0].read_bytes())
    rank, cause = killed[0] if killed else (failed.get_first_failure()[0], "an early exit")
    return RunError(f"Rank {rank} was ended by {cause}, so all ranks stopped. Repeat the command to resume.")


class _Relay:
    """Passes signals on to the ranks, which are in sessions of their own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.last_signal = 0

    def __call__(self, number: int) -> None:
        if number == signal.SIGINT == self.last_signal:
            os._exit(128 + number)  # The ranks end with their parent.
        self.last_signal = number
        (self._folder / "signal").write_text(str(number))
        for file in self._folder.glob("pid-*"):
            with suppress(ProcessLookupError):
                os.kill(int(file.name.removeprefix("pid-")), number)
