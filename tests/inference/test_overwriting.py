"""A command replaces only what it wrote, and never what was read."""

import csv
import errno
import json
import os
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import runner
from runner import components
from runner.storage.authorship import RECORD
from support import TINY, cli, once, refused, train
from support.data import COLOURS, PHOTOS, photo_folder, picture
from support.exports import only_trace

MINE = b"file,label\nmine.png,mine\n"


def plant(name, content=MINE):
    file = Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return file


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def table_run(table="set/labels.csv", name="run"):
    if not Path(table).exists():
        rows = [
            f"{picture(f'set/{colour}{index}.png', COLOURS[colour], seed=index).name},{colour}\n"
            for colour in COLOURS
            for index in range(4)
        ]
        plant(table, "".join(["file,label\n", *rows]).encode())
    return train("data=csv", "data.root=set", "data.image_size=16", "data.workers=0", name=name).path


@once
def photo_run():
    picture("new/a.png")
    train(f"data.root={photo_folder('set')}", base=PHOTOS)
    return Path.cwd()


def move_data(run, old, new):
    settings = run / "config.yaml"
    settings.write_text(settings.read_text().replace(str(old), str(new)))


@pytest.fixture
def run():
    """Returns a run whose data is the test's own folder `set`."""
    run = Path("outputs/run").absolute()
    move_data(run, photo_run(), Path.cwd())
    return run


@pytest.fixture
def no_work(monkeypatch):
    """Within this block, a command that starts on its images fails the test."""

    @contextmanager
    def forbidding():
        with monkeypatch.context() as patch:
            for method in ("predict", "losses"):
                patch.setattr(components.Classification, method, lambda *_: pytest.fail("the work has started"))
            yield

    return forbidding


@pytest.fixture
def quick_export(monkeypatch):
    only_trace(monkeypatch)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("predict RUN new --out out/a.csv --draw out", "a.csv"),
        ("predict RUN new --out out/a.json --draw out", "a.predicted.jpg"),
        ("eval RUN --out out", "predictions.csv"),
        ("eval RUN --out out", "confusion.png"),
        ("export RUN --out out/a.onnx", "a.onnx"),
        ("compare RUN --csv out/a.csv --latex out/a.tex", "a.tex"),
        ("compare RUN --csv out/a.csv --html out/a.html", "a.html"),
        ("compare RUN --csv out/a.csv --figures out", "scores.svg"),
        ("check CONFIG --draw out", "augmented-1.drawn.jpg"),
    ],
)
def test_a_command_replaces_only_its_own_unchanged_output(run, no_work, quick_export, command, name):
    words = {"RUN": [run], "CONFIG": [*PHOTOS, "data.root=set"]}
    arguments = [part for word in command.split() for part in words.get(word, [word])]
    file = plant(f"out/{name}")
    with no_work():
        assert "--overwrite" in refused(*arguments)
    assert contents("out") == {file: MINE}

    cli(*arguments, "--overwrite")
    assert file.read_bytes() != MINE and not list(Path("out").glob(".*"))
    os.utime(file, (0, 0))
    cli(*arguments)
    written = file.stat()
    assert written.st_mtime > 0

    file.write_bytes(file.read_bytes()[:-1] + b"#")  # The edit changes neither the size nor the time.
    os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    edited = contents("out")
    refused(*arguments)
    assert contents("out") == edited


def test_python_has_the_same_rule(run, quick_export):
    loaded = runner.load(run)
    for name, write in {
        "a.csv": lambda **more: loaded.predict("new", out="a.csv", **more),
        "a.onnx": lambda **more: loaded.export("a.onnx", **more),
        "a.tex": lambda **more: runner.compare(run, latex="a.tex", **more),
    }.items():
        file = plant(name)
        with pytest.raises(runner.UserError):
            write()
        assert file.read_bytes() == MINE
        write(overwrite=True)
        write()
        assert file.read_bytes() != MINE


def test_the_training_table_is_never_written_under_any_name():
    run, table = table_run(), Path("set/labels.csv")
    labels = table.read_bytes()
    Path("soft.csv").symlink_to(table)
    Path("hard.csv").hardlink_to(table)
    Path("door").symlink_to("set")
    Path("out").mkdir()
    Path("out/predictions.csv").symlink_to(table.absolute())
    for name in (table, "soft.csv", "hard.csv", "door/labels.csv", "out/../set/labels.csv"):
        assert "never" in refused("predict", run, "set/red0.png", "--out", name, "--overwrite")
        assert "never" in refused("compare", run, "--csv", name, "--overwrite")
    refused("predict", run / "checkpoints/best.pt", "set/red0.png", "--out", table, "--overwrite")
    refused("eval", run, "--out", "out", "--overwrite")
    assert {Path(name).read_bytes() for name in (table, "soft.csv", "out/predictions.csv")} == {labels}


@pytest.mark.charts
def test_a_sweep_and_its_jobs_spare_the_data_of_the_runs_beside_it():
    table_run()
    cli("-m", *TINY, "seed=0,1", "trainer.max_steps=1", "name=sweep")
    labels = Path("set/labels.csv").read_bytes()
    refused("compare", "outputs/sweep", "--csv", "set/labels.csv", "--overwrite")
    refused("predict", "outputs/sweep/seed=0", "set/red0.png", "--out", "set/labels.csv", "--overwrite")
    assert Path("set/labels.csv").read_bytes() == labels


def test_predictions_that_became_a_training_table_are_data():
    teacher = table_run()
    shutil.copytree("set", "more", ignore=shutil.ignore_patterns("*.csv"))
    labels = iter(list(COLOURS) * 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(components.Classification, "prediction_rows", lambda *_: [{"label": next(labels)}])
        cli("predict", teacher, Path("more").absolute(), "--out", "more/labels.csv")
    before = Path("more/labels.csv").read_bytes()
    student = train("data=csv", "data.root=more", "data.image_size=16", "data.workers=0", name="student").path
    for run in (student, teacher):
        refused("predict", run, "more", "--out", "more/labels.csv")
        refused("predict", run, "more", "--out", "more/labels.csv", "--overwrite")
    assert Path("more/labels.csv").read_bytes() == before


def test_the_other_inputs_are_never_written(run):
    weights = run / "checkpoints/best.pt"
    later = train("data.root=set", f"init_from={run}", base=PHOTOS, name="later").path
    for name in ("weights.csv", "weights.onnx"):
        Path(name).hardlink_to(weights)
    Path("record.json").symlink_to(run / "summary.json")
    image = picture("new/a.predicted.jpg")
    other = shutil.copytree("set", "other")
    picture("other/val/red/confusion.png")
    before = contents(".")
    for arguments in [
        ("predict", run, "new", "--out", run / "summary.json"),
        ("predict", run, "new", "--out", later / "meta.json"),
        ("predict", run, "new", "--out", run / "sweep.json"),
        ("predict", run, "new", "--out", "record.json"),
        ("predict", run, "new", "--out", "weights.csv"),
        ("predict", run, "new/a.png", image, "--draw", "new"),
        ("export", later, "--out", "weights.onnx"),
        ("compare", run, "--csv", weights),
        ("compare", run, "--latex", run / "config.yaml"),
        ("eval", run, f"data.root={other}", "--out", "other/val/red"),
    ]:
        refused(*arguments, "--overwrite")
    assert {file: content for file, content in contents(".").items() if file.parts[0] != "cache"} == {
        file: content for file, content in before.items() if file.parts[0] != "cache"
    }


def test_a_copy_a_protected_file_and_another_commands_file_are_the_users(run):
    cli("predict", run, "new", "--out", "a.csv")
    refused("predict", run, "new", "--out", shutil.copy2("a.csv", "kept.csv"))
    refused("compare", run, "--csv", "a.csv")
    Path("a.csv").chmod(0o444)
    refused("predict", run, "new", "--out", "a.csv")
    refused("compare", run, "--csv", "one.txt", "--latex", "one.txt")
    assert not Path("one.txt").exists()


def test_either_record_is_enough_and_no_cache_is_needed(run, monkeypatch):
    command = ("predict", run, "new", "--out", "out/a.csv")
    monkeypatch.setenv("XDG_CACHE_HOME", str(plant("blocked").absolute()))
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("blocked").absolute()))
    cli(*command)
    cli(*command)
    (run / RECORD).unlink()
    refused(*command)

    monkeypatch.setenv("XDG_STATE_HOME", str(Path("state").absolute()))
    (run / RECORD).mkdir()  # The run cannot take a record now, even from root.
    cli(*command, "--overwrite")
    cli(*command)
    assert os.listdir("out") == ["a.csv"]


def test_pages_in_a_run_move_with_it_and_an_edited_one_is_the_users(run):
    cli("eval", run)
    copy = Path(shutil.copytree(run, "copy"))
    cli("eval", copy)
    assert sorted(os.listdir(copy / "eval/val-best")) == sorted(os.listdir(run / "eval/val-best"))
    file = plant(copy / "eval/val-best/predictions.csv")
    refused("eval", copy)
    assert file.read_bytes() == MINE
    page = plant(copy / "eval/val-last/report.html")
    refused("eval", copy, "--checkpoint", "last")
    assert page.read_bytes() == MINE


def test_pages_from_before_the_record_do_not_block_and_are_not_lost(run):
    cli("eval", run)
    (run / RECORD).unlink()
    table = run / "eval/val-best/predictions.csv"
    right = table.read_bytes()
    plant(table)
    refused("predict", run, "new", "--out", plant(table.with_name("notes.csv")))
    cli("eval", run)
    assert table.read_bytes() == right
    assert [file.read_bytes() for file in table.parent.glob("*.csv.old")] == [MINE]


@pytest.mark.charts
def test_a_sweep_replaces_its_report_unless_it_was_edited():
    sweep, page = ("-m", *TINY, "seed=0,1", "trainer.max_steps=1", "name=sweep"), Path("outputs/sweep/report.html")
    cli(*sweep)
    cli("compare", page.parent, "--html", page)
    (page.parent / RECORD).unlink()
    os.utime(page, (0, 0))
    cli(*sweep)
    assert page.stat().st_mtime > 0
    edited = plant(page, page.read_bytes() + b"<p>My notes</p>").read_bytes()
    cli(*sweep)
    assert page.read_bytes() == edited


def test_drafts_replace_nothing(run):
    theirs = {plant(f"out/{name}") for name in ("a.partial.csv", ".a.csv.part", "a.csv.part", ".b.csv.part")}
    cli("predict", run, "new", "--out", "out/a.csv", "--overwrite")
    cli("compare", run, "--csv", "out/b.csv")
    assert {file for file, content in contents("out").items() if content == MINE} == theirs
    assert len(contents("out")) == len(theirs) + 2


def test_a_file_that_is_saved_during_the_work_is_kept(run, monkeypatch):
    monkeypatch.setattr(components.Classification, "prediction_rows", lambda *_: plant("a.csv") and [{"label": "x"}])
    assert "a.partial.csv" in refused("predict", run, "new", "--out", "a.csv")
    assert Path("a.csv").read_bytes() == MINE
    assert Path("a.partial.csv").read_text() == "file,label\nnew/a.png,x\n"


@contextmanager
def room_for(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("suffix", "read"), [("csv", lambda text: list(csv.DictReader(text.splitlines()))), ("json", json.loads)]
)
def test_a_full_disk_leaves_whole_rows(run, suffix, read):
    out, partial = Path(f"a.{suffix}"), Path(f"a.partial.{suffix}")
    command = ("predict", run, "set/train", "--out", out)
    cli(*command)
    whole = out.read_text()
    for size in (len(whole) // 2, len(whole) // 2 + 7):
        with room_for(size):
            text = cli(*command, code=1).text
        rows = read(partial.read_text())
        assert rows and rows == read(whole)[: len(rows)] and out.read_text() == whole
        assert os.strerror(errno.EFBIG) in text and out.name in text and "checkpoints" not in text
    cli(*command)
    assert not list(Path().glob("a.partial*"))


def test_a_full_disk_leaves_the_earlier_export(run, quick_export):
    loaded = runner.load(run)
    loaded.export("out/a.onnx")
    before = contents("out")
    with room_for(2), pytest.raises(runner.RunError, match=rf"a\.onnx: {os.strerror(errno.EFBIG)}"):
        loaded.export("out/a.onnx")
    assert contents("out") == before
    loaded.export("out/a.onnx")


def test_a_checkpoint_file_finds_the_moved_data_as_its_run_does(quick_export):
    run = train(f"data.root={photo_folder('set')}", base=PHOTOS).path
    right = cli("eval", run, "--json").json
    Path("set").rename("moved")
    move_data(run, Path("set").absolute(), Path("moved").absolute())
    Path("link.pt").symlink_to(run / "checkpoints/best.pt")
    assert cli("eval", run / "checkpoints/best.pt", "--json").json == right
    assert cli("eval", "link.pt", "--json").json["metrics"] == right["metrics"]
    cli("export", run / "checkpoints/best.pt", "--out", "a.onnx")
    assert runner.load("link.pt").summary == runner.load(run).summary


def test_a_checkpoint_file_finds_the_modules_of_its_working_folder(monkeypatch):
    body = "nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))"
    plant("project/net_of_the_project.py", f"from torch import nn\nnet = lambda num_classes: {body}".encode())
    plant("project/conf/model/own.yaml", b"_target_: net_of_the_project.net\n")
    image, path = picture("a.png").absolute(), list(sys.path)
    monkeypatch.chdir("project")
    run = train("model=own", base=["--config-dir=conf", *(line for line in TINY if "widths" not in line)]).path
    right = cli("predict", run, image, "--trust", "--json").json
    monkeypatch.chdir("..")
    sys.path[:] = path
    del sys.modules["net_of_the_project"]
    assert cli("predict", run / "checkpoints/best.pt", image, "--trust", "--json").json == right
