"""What people bring from other Hydra projects."""

from pathlib import Path

import pytest

from support import TINY, SavedRun, cli, refused, train
from support.data import write_files

OWN = ("--config-dir", "own", *TINY, "experiment=mine")
PROJECT = """
import os
from hydra.experimental.callback import Callback
from torch import nn

def net(num_classes, fail):
    assert not fail
    open("made-here", "w").close()
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))

class Note(Callback):
    def __init__(self):
        self.file = os.path.abspath("statuses")

    def on_job_end(self, config, job_return, **more):
        with open(self.file, "a") as file:
            print(job_return.status.name, file=file)
"""


@pytest.mark.parametrize("content", ["trainer: {epochs: 3}", "defaults: [override /optimizer: adamw]\nseed: 1"])
def test_a_missing_package_line_is_named(content):
    write_files({"own/experiment/mine.yaml": content})
    assert "# @package _global_" in refused(*OWN)


def test_a_key_that_others_interpolate_is_accepted():
    recipe = """# @package _global_
base_lr: 0.02
sizes: {batch: 8, unused: 1}
optimizer: {lr: "${base_lr}"}
scheduler: {warmup_steps: 0}
trainer: {every: 2, log_every_steps: "${.every}"}
data: {eval_batch_size: "${sizes.batch}"}
"""
    write_files({"own/experiment/mine.yaml": recipe})
    assert "sizes.unused" in refused(*OWN)
    write_files({"own/experiment/mine.yaml": recipe.replace(", unused: 1", "")})
    first = train("base_lr=0.03", "trainer.log_every_steps=1", "trainer.stop_after_steps=1", base=OWN)
    assert first.column("lr/default") == [0.03] and "Finished" in cli("resume", first.path).text
    assert train(base=OWN, name="as written").column("step") == [2, 4, 6, 8]
    cli("-m", *OWN, "base_lr=0.1,0.2", "name=sweep")
    assert sorted(arm["lr"] for arm in cli("compare", "outputs/sweep", "--json").json["arms"]) == [0.1, 0.2]


@pytest.mark.charts
def test_chdir_callbacks_and_failed_jobs():
    write_files({"habits.py": PROJECT, "own/model/net.yaml": "_target_: habits.net\nfail: false\n"})
    base = ("--config-dir", "own", "model=net", "logger=none", "trainer=debug", "hydra.job.chdir=true")
    noted = (*base, "+hydra.callbacks.note._target_=habits.Note")
    for again in ("false", "true"):
        cli(*base, "name=run", f"restart={again}")
        assert Path("outputs/run/made-here").exists() and SavedRun(Path("outputs/run")).meta["cwd"] == str(Path.cwd())
    cli(*noted, "lr_scale=1e39", code=1)
    cli("-m", *noted, "model.fail=false,true", code=1)
    assert Path("statuses").read_text().split() == ["FAILED", "COMPLETED", "FAILED"]
    assert "cannot import no.Such" in refused("+hydra.callbacks.note._target_=no.Such")
