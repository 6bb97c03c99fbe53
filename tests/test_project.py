"""The project as a whole: its layers, its public surface, its docs and its package."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import loopback_only
import pytest

from runner.cli.commands import parsers
from runner.training import loop
from support import ROOT, TINY_DETECTOR, SavedRun, cli, train
from support.data import COLOURS, photo_folder, picture, write_files
from support.repositories import publish, repository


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


def test_every_help_leads_with_an_example_that_parses():
    overview = cli("--help").out
    for name, parser in parsers().items():
        label, program, command, *arguments = shlex.split(parser.format_help().partition("\n")[0])
        assert (label, program, command) == ("example:", "runner", name) and f"runner {name} " in overview
        parser.parse_intermixed_args(arguments)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands_of(page):
    return [shlex.split(line) for line in re.findall(r"(?m)^\$ runner (.*)", (ROOT / page).read_text())]


def test_the_walk_through_to_a_detector():
    write_files({"set/data.yaml": "train: images\nval: images\nnames: [cell]"})
    for index in range(4):
        picture(f"set/images/{index}.jpg", size=(64 + index, 64))
        write_files({f"set/labels/{index}.txt": "0 .5 .5 .4 .4"})
    shutil.make_archive("cells", "zip", "set")
    tiny = [line for line in TINY_DETECTOR if not re.match(r"data=|data\.\w+_images", line)]
    for arguments in commands_of("docs/detector.md"):
        cli(*arguments, *[*tiny, "model.pretrained=false"] * ("experiment=detect" in arguments))
    assert Path("cells.onnx").exists() and list(Path("sheets").iterdir())


def test_the_walk_through_to_a_table():
    sweep, compare = commands_of("docs/paper.md")
    cli(*sweep, "decide.seeds=[2]", "trainer.max_steps=2", "trainer.threads=1", "logger=none")
    cli(*compare)
    assert blocks("docs/paper.md", "latex")[0].splitlines()[2].strip() in Path("table.tex").read_text()


def test_the_walk_through_to_a_deployed_model_and_the_python_example():
    publish(repository("dinov2"), "facebook/dinov2-small", "0" * 40)
    photo_folder("flowers", [("", 3)], dict(list(COLOURS.items())[:2]))
    picture("new_photos/a.jpg")
    for arguments in commands_of("docs/photographs.md"):
        cli(*arguments)
    assert "new_photos/a.jpg" in Path("labels.csv").read_text() and Path("model.onnx").exists()
    exec(blocks("docs/commands.md", "python")[0], {})
    assert SavedRun(Path("outputs/notebook")).summary["status"] == "finished"


def test_ci_calls_the_readmes_test_command():
    assert blocks("README.md", "bash")[1].strip() in (ROOT / ".ci/run").read_text()


def test_the_docs_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)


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
        ["sweeps=seeds", "seed=0,1", "trainer=debug"],
    ):
        result = subprocess.run(
            [sys.executable, "-S", "-m", "runner", *arguments], env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
    assert SavedRun(Path("outputs/run")).summary["best"]["value"] >= 0.97


def test_the_tests_reach_loopback_only():
    sys.audit("socket.getaddrinfo", "127.0.0.1", 80, 0, 0, 0)
    with pytest.raises(OSError, match="loopback only"):
        sys.audit("socket.getaddrinfo", "example.invalid", 80, 0, 0, 0)  # the event alone: nothing is looked up
    assert not loopback_only.is_local("192.0.2.1")
