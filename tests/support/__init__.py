"""Ways to run the program and to read what it left."""

import contextlib
import functools
import hashlib
import io
import json
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
import time
import traceback
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from runner.cli.main import main
from support.caches import cache_merged_configs, cache_onnx_operators, copy_configs_quickly
from support.charts import spare_charts
from support.forking import ForkedPython, fork_the_launchers_children

fork_the_launchers_children()
cache_merged_configs()
cache_onnx_operators()
copy_configs_quickly()

ROOT = Path(__file__).resolve().parents[2]
TINY = (
    "logger=none",
    "trainer.device=cpu",
    "model.widths=[8,8]",
    "trainer.epochs=2",
    "trainer.steps_per_epoch=4",
    "data.batch_size=16",
)
TINY_DETECTOR = (
    "logger=none",
    "trainer.device=cpu",
    "data=shapes",
    "data.train_images=8",
    "data.val_images=3",
    "data.image_size=64",
    "data.batch_size=2",
    "model=timm_detector",
    "model.backbone=test_resnet",
    "model.fpn_channels=64",
    "model.head_width=16",
    "model.options={box_batch_size_per_image:16,rpn_post_nms_top_n_train:32,rpn_post_nms_top_n_test:16,box_detections_per_img:8}",
    "trainer.epochs=1",
)


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)


def cli(*arguments, code=0):
    """Runs the command line in this process."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        result = Result(main(list(map(str, arguments))), out.getvalue(), err.getvalue())
    assert result.code == code, result.text
    return result


def refused(*arguments):
    text = cli(*arguments, code=2).text
    assert "Traceback" not in text
    return text


def train(*overrides, name="run", base=TINY, code=0):
    result = cli(*base, *overrides, f"name={name}", code=code)
    return SavedRun(Path("outputs", str(name)).absolute(), result.text)


def once(make):
    """Decorates a function that fills the working folder, so that it runs once a session for each set of arguments.

    Each call copies the files into the test's folder and returns what `make` returned. An absolute path in either, such
    as a run's `data.root`, still leads to the original, which no test may change.
    """

    @functools.wraps(make)
    def copy(*arguments, **options):
        key = repr((make.__module__, make.__qualname__, arguments, options))
        home = Path(os.environ["RUNNER_TEST_SESSION"], hashlib.sha256(key.encode()).hexdigest()[:16])
        files, result = home / "files", home / "result"
        with FileLock(f"{home}.lock"):
            if not result.exists():
                shutil.rmtree(home, ignore_errors=True)  # what a failed attempt left
                files.mkdir(parents=True)
                with pytest.MonkeyPatch.context() as patch:
                    patch.chdir(files)
                    patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
                    result.write_bytes(pickle.dumps(make(*arguments, **options)))
        shutil.copytree(files, ".", symlinks=True, dirs_exist_ok=True)
        return pickle.loads(result.read_bytes())

    return copy


def trained(*overrides, name="run", base=TINY):
    """Returns a copy of the run that `train` would make. It is trained once a session, and can read no test's files."""
    return SavedRun(Path("outputs", str(name)).absolute(), _train_once((*base, *overrides), name))


@once
def _train_once(arguments, name):
    return train(base=arguments, name=name).text


def python(*arguments, code=0, timeout=120):
    """Runs `python *arguments` in a process of its own that has the libraries imported already."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = ForkedPython([sys.executable, *arguments], stdout=out, stderr=err)
        try:
            process.wait(timeout)
        finally:
            process.kill()
        out.seek(0)
        err.seek(0)
        result = Result(process.returncode, out.read(), err.read())
    assert result.code == code, result.text
    return result


@dataclass
class SavedRun:
    path: Path
    text: str = ""

    def read(self, name):
        return json.loads((self.path / name).read_text())

    @property
    def summary(self):
        return self.read("summary.json")

    @property
    def meta(self):
        return self.read("meta.json")

    @property
    def rows(self):
        rows = map(json.loads, (self.path / "metrics.jsonl").read_text().splitlines())
        return [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in rows]

    def column(self, name):
        return [row[name] for row in self.rows if name in row]

    def checkpoint(self, which="last"):
        return torch.load(self.path / f"checkpoints/{which}.pt", weights_only=True, map_location="cpu")

    @property
    def weights(self):
        return self.checkpoint()["model"]


def assert_same_weights(first, second, atol=0.0):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=atol)


def assert_same_run(first, second):
    assert first.rows == second.rows
    assert first.summary["best"] == second.summary["best"]
    assert first.summary["status"] == second.summary["status"] == "finished"
    for which in ("last", "best"):
        one, other = first.checkpoint(which), second.checkpoint(which)
        assert (one["step"], one["selected"], one.get("scaler")) == (
            other["step"],
            other["selected"],
            other.get("scaler"),
        )
        for key in ("model", "ema"):
            assert_same_weights(one.get(key, {}), other.get(key, {}))


def assert_resumes_and_scores_again(base, *trust):
    """Returns the run."""
    train("trainer.stop_after_steps=1", base=base)
    run = train(base=base)
    assert run.meta["resumes"] and not run.meta["changes"]
    assert_same_run(run, train(base=base, name="whole"))
    assert cli("eval", run.path, "--json", *trust).json["metrics"] == {
        name: value for name, value in run.summary["best"]["metrics"].items() if name.startswith("val/")
    }
    return run


class Process:
    """The command line in a process and session of its own, forked from one that has torch imported."""

    def __init__(self, *arguments, before=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["support.warm"])
        self._log = Path(f"process-{uuid.uuid4().hex}.log").absolute()
        self._log.touch()
        self._process = context.Process(
            target=_serve, args=(list(map(str, arguments)), dict(os.environ), self._log, before)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def text(self):
        return self._log.read_text()

    @property
    def running(self):
        return self._process.is_alive()

    def wait(self, timeout=120):
        self._process.join(timeout)
        if self.running:
            self._process.kill()
            raise TimeoutError(self.text)
        return self._process.exitcode

    def finish(self, code=0):
        assert self.wait() == code, self.text
        return self.text

    def until(self, condition):
        wait_for(lambda: condition() or not self.running)
        assert self.running, self.text

    def descendants(self):
        parents = {}
        for status in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                parents[int(status.parent.name)] = int(status.read_text().rpartition(")")[2].split()[1])
        found = [self.pid]
        for pid in found:
            found += [child for child, parent in parents.items() if parent == pid]
        return found[1:]


def _serve(arguments, environment, log, before):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    os.environ.pop("WANDB_SERVICE", None)  # the W&B service of an earlier test
    # W&B made this folder when the fork server imported it, and the first process to end deletes it.
    sys.modules["wandb.sdk.data_types._private"].MEDIA_TMP.name = tempfile.mkdtemp(
        dir=Path(environment["HF_HOME"]).parent
    )
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    spare_charts()
    try:
        if before:
            before()
        code = main(arguments)
    except Exception:
        traceback.print_exc()
        code = 1
    __import__("atexit")._run_exitfuncs()  # multiprocessing skips them, and W&B stops its service in one
    sys.exit(code)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_for(condition, timeout=120):
    """Rests longer after a condition that is costly to check, such as one that starts a program."""
    deadline = time.monotonic() + timeout
    while True:
        asked = time.monotonic()
        if condition():
            return
        assert asked < deadline, "timed out"
        time.sleep(min(0.2, 0.005 + 5 * (time.monotonic() - asked)))


def rows_logged(path):
    file = Path(path, "metrics.jsonl")
    return file.read_bytes().count(b"\n") if file.exists() else 0
