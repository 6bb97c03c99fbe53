"""Starts Python programs by forking this process, which saves each the four seconds that importing torch takes.

The child is a real process with a real parent, so signals, locks and exit codes behave as after a cold start. It keeps
only the installed libraries, and imports the runner and the user's code afresh. The audit hook that holds the tests to
loopback cannot be removed, so it holds in the child too.
"""

import atexit
import gc
import importlib
import itertools
import logging
import multiprocessing
import os
import runpy
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
import traceback
import types
import warnings
from pathlib import Path

COLD = "RUNNER_TEST_COLD_STARTS"
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), *site.getsitepackages())


def fork_python(arguments, environment, keep=(), output=None, new_session=False):
    """Runs `python *arguments` and returns its process id.

    The child inherits the descriptors in `keep`. The two in `output` become its standard output and error.
    """
    importlib.import_module("torchvision")  # once here, and not in each child
    if pid := os.fork():
        return pid
    code = 1
    try:
        if new_session:
            os.setsid()
        environment = dict(environment)
        os.environ.clear()
        os.environ.update(environment)
        _reset_files(keep, output)
        _reset_interpreter()
        _reload_hotcoco()
        code = _run(list(map(str, arguments)))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _reset_files(keep, output):
    for target, descriptor in enumerate(output or (), 1):
        os.dup2(descriptor, target)
    # Inherited objects still hold these numbers, so they are blanked. Closing would free the numbers for new files.
    blank = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {1, 2, blank, *keep}:
        os.dup2(blank, descriptor, inheritable=descriptor == 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115


def _reset_interpreter():
    gc.freeze()  # the parent's garbage is not the child's to finalise
    atexit._clear()
    threading.current_thread()._daemonic = False
    multiprocessing.process._children.clear()
    multiprocessing.set_start_method(None, force=True)
    warnings.resetwarnings()
    warnings.simplefilter("ignore", DeprecationWarning)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for logger in (logging.getLogger(), logging.getLogger("runner")):
        logger.handlers.clear()
        logger.propagate = True
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__dict__", {}).get("__spec__")
        places = [spec.origin] if spec and spec.has_location else []
        if any(not place.startswith(_LIBRARIES) for place in places) or name.partition(".")[0] == "tests":
            del sys.modules[name]
    sys.meta_path[:] = [finder for finder in sys.meta_path if "_pytest" not in type(finder).__module__]
    installed = [place for place in sys.path if place.startswith(_LIBRARIES)]
    sys.path[:] = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *installed]
    sys.path_importer_cache.clear()


def _reload_hotcoco():
    """Its pool of threads does not survive a fork, and scoring would wait for ever. A copy of it starts a new pool."""
    if "hotcoco" not in sys.modules:
        return
    folder = tempfile.mkdtemp(dir=os.environ["RUNNER_TEST_SESSION"])
    shutil.copytree(sys.modules["hotcoco"].__path__[0], Path(folder, "hotcoco"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "hotcoco"]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    importlib.import_module("hotcoco")
    sys.path.remove(folder)


def _run(arguments):
    """Interprets `[-P | -u] (-c PROGRAM | -m MODULE | SCRIPT) ...` as Python does, and returns the exit code."""
    first, *rest = itertools.dropwhile(("-P", "-u").__contains__, arguments)
    if arguments[0] != "-P":
        sys.path.insert(0, os.getcwd() if first in ("-c", "-m") else str(Path(first).absolute().parent))
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        if first == "-c":
            sys.argv = [first, *rest[1:]]
            exec(rest[0], vars(main))
        elif first == "-m":
            sys.argv = rest
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = [first, *rest]
            runpy.run_path(first, run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, int | None):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    finally:
        multiprocessing.util._exit_function()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


class ForkedPython(subprocess.Popen):
    """A `Popen` of `[sys.executable, ...]` in a session of its own. `stdout` and `stderr` are open files, if given."""

    def __init__(self, command, env=None, stdout=None, stderr=None):
        self._environment = os.environ if env is None else env
        self._output = (stdout.fileno() if stdout else 1, stderr.fileno() if stderr else 2)
        super().__init__(command)

    def _execute_child(self, command, *_):
        self.pid = fork_python(command[1:], self._environment, output=self._output, new_session=True)
        self._child_created = True


def fork_the_launchers_children():
    """Has torch's launcher fork its ranks, and joblib its workers, except in a test that asks for `cold_starts`."""
    from joblib.externals.loky.backend import fork_exec as loky
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    start_rank, start_worker = SubprocessHandler._popen, loky.fork_exec

    def rank(handler, command, env):
        if COLD in os.environ:
            return start_rank(handler, command, env)
        return ForkedPython(command, env, handler._stdout, handler._stderr)

    def worker(command, keep_fds, env=None):
        if COLD in os.environ:
            return start_worker(command, keep_fds, env)
        return fork_python(command[1:], os.environ | (env or {}), keep=set(map(int, keep_fds)))

    SubprocessHandler._popen, loky.fork_exec = rank, worker
