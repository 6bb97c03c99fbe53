"""Mistakes that Hydra or the user's own code would otherwise report in their own words, or with a traceback."""

import re

import pytest

from runner.config.compose import Composer, resolve
from runner.config.saved import reopen
from runner.config.validate import validate
from runner.errors import UserError
from support import TINY, cli, refused
from support.data import write_files
from support.projects import own_modules  # noqa: F401

pytestmark = pytest.mark.quick

NET = """
from torch import nn

def net(num_classes, width: int, gain, dropout=0.1, broken=False):
    assert not broken
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Dropout(dropout / gain), nn.Linear(width, num_classes))
"""


@pytest.mark.parametrize(
    ("argument", "fix"),
    [
        ("seed=range(3)", "seed=range(3) gives several values. Add -m"),
        ("+optimizer=adam", "optimizer=adam with no +"),
        ("++optimizer=adam", "optimizer=adam with no +"),
        ("experiment=null", "name of an option"),
        ("model={a:1}", "model.KEY=VALUE"),
        ("~trainer.max_steps", "~trainer.max_steps deletes nothing"),
        ("model.widths={a:1}", "model.widths={a:1}: a mapping"),
        ("hydra.job.chdir=maybe", "hydra.job.chdir=maybe is not valid"),
        ("hydra.launcher.n_jobs=2", "hydra/launcher=joblib"),
        ("a b=1", "the key 'a b'"),
    ],
)
def test_a_bad_override_is_refused_with_the_fix(argument, fix):
    assert fix in refused(argument)


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("# @package _global_\ndefaults: adam", "must be a list"),
        ("# @package _global_\ndefaults: [mine]", "in a circle"),
        ("# @package _global_\nmodel: {widths: {a: 1}}", "experiment/mine: a mapping"),
        ("# @package _global_\nhydra: {jobs: 1}", "experiment/mine.yaml sets hydra.jobs"),
        ("# @author: a b c\nseed: 1", "mine.yaml"),
    ],
)
def test_a_bad_file_is_refused_with_the_fix(text, fix):
    write_files({"own/experiment/mine.yaml": text})
    assert fix in refused("--config-dir", "own", "experiment=mine")


def test_a_wrong_type_for_ones_own_model_is_refused_by_its_key(own_modules):  # noqa: F811
    write_files({"typed.py": NET, "own/model/net.yaml": "_target_: typed.net\nwidth: 4\ngain: 1"})
    command = ("--config-dir", "own", *TINY[:2], "model=net")
    for override in ("model.width=wide", "model.width=4.5", "+model.dropout=some", "model.gain=high"):
        key = override.lstrip("+").partition("=")[0]
        text = refused(*command, override)
        assert f"built with {key}=" in text and "typed.py, line 6" in text
    with pytest.raises(AssertionError):  # A fault in the code keeps its traceback.
        cli(*command, "+model.broken=true")


@pytest.mark.parametrize(
    ("argument", "fix"),
    [("optimizer.roh=1", "optimizer.rho?"), ("trainer.ampp=bf16", "trainer.amp?"), ("experiment=probe", "rerun")],
)
def test_a_saved_run_refuses_a_key_that_it_lacks(argument, fix):
    saved = validate(resolve(Composer().compose(["optimizer._target_=mine.SAM", "+optimizer.rho=0.05"])))[0].settings
    with pytest.raises(UserError, match=re.escape(fix)):
        reopen(saved, [argument])
    optimizer = reopen(saved, ["optimizer.rho=2", "+optimizer.adaptive=true"])[0].node("optimizer")
    assert (optimizer["rho"], optimizer["adaptive"]) == (2, True)
