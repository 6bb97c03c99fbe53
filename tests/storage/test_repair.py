"""A damaged small file is no dead end."""

import shutil
from pathlib import Path

import pytest

import runner
from support import TINY, SavedRun, assert_same_run, cli, refused, train
from support.data import picture
from support.parts import own

RUN = Path("outputs/run")
FILES = ["summary.json", "meta.json", "config.yaml"]


@pytest.mark.parametrize("content", [b"", b"\0" * 64, b'{"status": ['])
@pytest.mark.parametrize("name", FILES)
def test_a_paused_run_continues_exactly(name, content):
    train("trainer.stop_after_steps=6")
    shutil.copytree(RUN, "copy")
    for folder, command in [(RUN, (*TINY, "name=run")), (Path("copy").absolute(), ("resume", "copy"))]:
        (folder / name).write_bytes(content)
        text = cli(*command).text
        assert text.count("is rebuilt") == 1 and "from step 6" in text and "code has changed" not in text
        assert_same_run(SavedRun(folder), train(name="whole"))
        assert (folder / f"{name}.damaged").read_bytes() == content


@pytest.mark.parametrize("name", FILES)
def test_a_finished_run_predicts_restarts_and_stays_finished(name):
    before = train().summary
    for command in (["predict", RUN, picture("a.jpg")], ["eval", RUN], ["resume", RUN]):
        (RUN / name).write_text("")
        assert "Training" not in cli(*command).text
    after = SavedRun(RUN).summary
    assert [after[key] for key in ("status", "step", "best", "metrics")] == [
        before[key] for key in ("status", "step", "best", "metrics")
    ]
    (RUN / name).write_text("")
    assert "Training" in cli("resume", RUN, "restart=true").text


@pytest.mark.parametrize("name", FILES)
def test_a_sweep_and_its_verdict_survive(name):
    command = ("-m", *own(), "data.test={_target_:support.parts.Points,size:9}", "seed=0,1", "name=sweep")
    cli(*command)
    compare = ("compare", "outputs/sweep", "--metric", "test/loss", "--json")
    scores = cli(*compare).json["arms"][0]["scores"]
    for again in (compare, command):
        Path("outputs/sweep/seed=1", name).write_text("")
        assert "Training" not in (text := cli(*again).text) and "is rebuilt" in text
        assert [arm["scores"] for arm in cli(*compare).json["arms"]] == [scores]


def test_with_no_checkpoint_a_damaged_config_names_the_way_out():
    train("trainer.stop_after_minutes=1e-9")
    (RUN / "config.yaml").write_text("")
    assert "restart=true" in refused(*TINY, "name=run") and train("restart=true").summary["status"] == "finished"


@pytest.mark.parametrize("stop", [6, None])
def test_a_cut_history_is_said_and_its_last_row_returns(stop):
    overrides = ("trainer.log_every_steps=1", "monitor.metric=loss")
    whole = train(*overrides, name="whole").rows
    train(*overrides, f"trainer.stop_after_steps={stop or 'null'}")
    lines = (RUN / "metrics.jsonl").read_text().splitlines(keepends=True)
    (RUN / "metrics.jsonl").write_text("".join(lines[:2]) + lines[2][:20])
    assert runner.load(RUN).history[-1]["step"] == (stop or 8)
    run = train(*overrides)
    assert f"lacks the rows of steps 3 to {stop or 8}" in run.text and "Warning" not in train(*overrides).text
    assert run.column("step") == ([1, 2, 4, 6, 7, 8] if stop else [1, 2, 8])
    assert all(row.items() <= whole[row["step"] - 1].items() for row in run.rows) and run.rows[-1] == whole[-1]


def test_a_damaged_line_is_said_and_kept_aside():
    train("trainer.log_every_steps=1", "trainer.stop_after_steps=6")
    damaged = (RUN / "metrics.jsonl").read_text().replace('{"step": 2,', "\0\0x")
    (RUN / "metrics.jsonl").write_text(damaged)
    run = train("trainer.log_every_steps=1")
    assert "line 2 is damaged" in run.text and run.column("step") == [1, 3, 4, 5, 6, 7, 8]
    assert (RUN / "metrics.jsonl.damaged").read_text() == damaged


def test_a_config_that_is_cut_anywhere_is_rebuilt():
    settings = train("trainer.amp=bf16", "trainer.ema_decay=0.9", "trainer.stop_after_steps=2").checkpoint()["config"]
    text = (RUN / "config.yaml").read_text()
    for end in range(1, len(text) - 1, 37):
        (RUN / "config.yaml").write_text(text[:end])
        assert runner.Run(RUN).config == settings, text[:end]


def test_a_lost_meta_or_manifest_leaves_the_arms_their_names():
    command = ("-m", *TINY, "optimizer=sgd,adam", "seed=0,1", "name=sweep")
    cli(*command)
    for name in ("optimizer=sgd,seed=0/meta.json", "sweep.json"):
        Path("outputs/sweep", name).write_text("")
        arms = cli("compare", "outputs/sweep", "--json").json["arms"]
        assert {arm["label"]: arm["n"] for arm in arms} == {"optimizer=sgd": 2, "optimizer=adam": 2}
        assert "Training" not in cli(*command).text
    assert "Training" not in cli("resume", "outputs/sweep").text
