"""The project as a whole: its layers, its test command and its package."""

import inspect
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import loopback_only
import pytest

from runner.training import loop
from support import ROOT, SavedRun, python, train
from support.docs import blocks


def lint_imports(folder):
    program = "from importlinter.cli import lint_imports; exit(lint_imports(no_cache=True))"
    return subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)


def test_the_layers_hold():
    result = lint_imports(ROOT)
    assert result.returncode == 0, result.stdout


def test_a_relative_import_upwards_and_a_circle_break_them():
    shutil.copytree(ROOT / "runner", "runner")
    shutil.copy(ROOT / "pyproject.toml", ".")
    for file, line in [("loading/order.py", "from ..cli import main"), ("jobs/job.py", "from . import session")]:
        with Path("runner", file).open("a") as source:
            print(line, file=source)
    text = lint_imports(".").stdout
    assert "runner.loading.order -> runner.cli.main" in text and "folders BROKEN" in text


def test_at_most_five_frames_lie_between_run_py_and_the_loop(monkeypatch):
    stacks, step = [], loop.take_step
    monkeypatch.setattr(loop, "take_step", lambda *arguments: stacks.append(inspect.stack(0)) or step(*arguments))
    train("trainer.max_steps=1")
    ours = [frame.function for frame in stacks[0] if Path(frame.filename).is_relative_to(ROOT / "runner")]
    assert ours == ["train", "run", "run_job", "train_composed", "run_hydra", "main"]


def test_ci_calls_the_readmes_test_command():
    assert blocks("README.md")[1][1].strip() in (ROOT / ".ci/run").read_text()


def test_the_headline_command_from_a_wheel_outside_the_checkout():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path("dist").absolute()], cwd=ROOT, check=True
    )
    shutil.unpack_archive(next(Path("dist").iterdir()), "site", "zip")
    # -S leaves out the .pth file through which an editable install would supply the checkout.
    places = [ROOT / "tests/guard", Path("site").absolute(), sysconfig.get_path("purelib")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, places))}
    for arguments in (
        ["optimizer=adamw", "trainer.amp=bf16", "name=run"],
        ["sweeps=seeds", "seed=0,1", "trainer.max_steps=1", "logger=none"],
    ):
        result = subprocess.run(
            [sys.executable, "-S", "-m", "runner", *arguments], env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
    assert SavedRun(Path("outputs/run")).summary["best"]["value"] >= 0.97


def test_a_forked_child_is_held_to_loopback_too():
    event = "import sys; sys.audit('socket.getaddrinfo', 'example.invalid', 80, 0, 0, 0)"  # Nothing is looked up.
    assert "loopback only" in python("-c", event, code=1).err


def test_the_tests_reach_loopback_only():
    sys.audit("socket.getaddrinfo", "127.0.0.1", 80, 0, 0, 0)
    with pytest.raises(OSError, match="loopback only"):
        sys.audit("socket.getaddrinfo", "example.invalid", 80, 0, 0, 0)  # the event alone: nothing is looked up
    assert not loopback_only.is_local("192.0.2.1")
