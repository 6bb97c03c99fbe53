"""A run or sweep moves only into a folder that is free or its own."""

import itertools
import os
from pathlib import Path

import pytest

from runner.errors import UserError
from runner.storage.occupancy import require_room
from support import TINY, SavedRun, cli, once, refused, train
from support.data import write_files
from support.projects import contents

PLACE = Path("outputs/run")
RUN = (*TINY, "trainer.max_steps=1", "name=run")
SWEEP = ("-m", *RUN, "seed=0,1")


@pytest.mark.parametrize(
    "files",
    [
        {"mistakes/notes.txt": "mine"},
        {"report.html": "mine", ".lock": ""},
        {"train.log": "mine"},
        {"sweep.json": '{"mine": 1}'},
        {"ingredients.json": '{"flour": 1}'},
        {"meta.json": "mine"},
        {"meta.json": '{"mine": 1}', "config.yaml": "mine: 1"},
    ],
)
def test_a_folder_of_other_files_is_not_free(files):
    write_files({str(PLACE / name): text for name, text in files.items()})
    for kind, restart in itertools.product(["run", "sweep"], [False, True]):
        with pytest.raises(UserError, match=next(iter(files)).partition("/")[0]):
            require_room(PLACE, kind, restart)


@pytest.mark.parametrize("command", [RUN, SWEEP, (*RUN, "restart=true"), (*SWEEP, "restart=true")])
def test_a_folder_of_other_files_is_left_as_it_is(command):
    write_files({str(PLACE / "meta.json"): '{"mine": 1}', str(PLACE / "config.yaml"): "mine: 1"})
    before = contents()
    refused(*command)
    assert contents() == before


def test_rerun_and_a_sweeps_jobs_do_not_move_in_either():
    once(cli)(*SWEEP)
    write_files({"outputs/mine/notes.txt": "mine", "outputs/run/seed=3/mistakes/notes.txt": "mine"})
    before = contents()
    refused("rerun", PLACE, "name=mine")
    refused("rerun", PLACE / "seed=0", "name=mine")
    refused("resume", PLACE, "seed=2,3")
    (PLACE / "sweep.json").unlink()
    refused(*RUN)
    del before[PLACE / "sweep.json"]
    assert contents() == before


@pytest.mark.parametrize(("command", "run"), [(RUN, PLACE), (SWEEP, PLACE / "seed=1")])
def test_what_launchers_and_a_killed_start_leave_is_no_obstacle(command, run):
    names = ("slurm-1.out", "logs/1.err", ".hydra/config.yaml", ".submitit/1/1_log.out", ".DS_Store")
    files = {str(PLACE / name): "left" for name in names}
    write_files(files | {str(PLACE / ".lock"): "", str(PLACE / "meta.json"): '{"format_version": 1}'})
    cli(*command)
    assert SavedRun(run).summary["status"] == "finished"
    assert {Path(name).read_text() for name in files} == {"left"}


CALLBACK = """
from pathlib import Path
from hydra.experimental.callback import Callback

class Note(Callback):
    def on_job_start(self, config, **more):
        Path(config.hydra.runtime.output_dir, "note.txt").write_text("started")
"""


def test_a_callbacks_files_are_no_obstacle_even_after_a_failed_start():
    write_files({"noting_callback.py": CALLBACK})
    noted = "+hydra.callbacks.note._target_=noting_callback.Note"
    refused(*RUN, noted, "data=image_folder", "data.root=nowhere")
    assert (PLACE / "note.txt").exists()
    assert train(noted).summary["status"] == "finished"


@pytest.mark.parametrize("command", [RUN, SWEEP, (*RUN, "hydra.job.chdir=true")])
def test_restart_works_where_a_folder_in_use_cannot_be_renamed(command, monkeypatch):
    def as_on_windows(rename):
        def guarded(source, target):
            in_use = [Path.cwd(), *(link.resolve() for link in Path("/proc/self/fd").iterdir())]
            if os.path.isdir(source) and any(path.is_relative_to(source) for path in in_use):
                raise PermissionError(13, "The process cannot access the file", str(source))
            rename(source, target)

        return guarded

    once(cli)(*command)
    (PLACE / "earlier").touch()
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, as_on_windows(getattr(os, name)))
    cli(*command, "restart=true")
    assert len(list(Path("outputs").glob("run.old-*/earlier"))) == 1
    assert not (PLACE / "earlier").exists() and any(PLACE.rglob("best.pt"))
