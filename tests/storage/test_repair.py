"""A damaged small file is no dead end."""

from pathlib import Path

import pytest

import runner
from runner.storage.directory import RunDirectory
from support import TINY, SavedRun, assert_same_run, cli, once, refused, train, trained
from support.data import picture
from support.parts import own

RUN = Path("outputs/run")
FILES = ["summary.json", "meta.json", "config.yaml"]


@pytest.mark.parametrize("content", [b"", b"\0" * 64, b'{"status": [', b'{"format_version": 2, "step": "", "time": 1}'])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_rebuilt_and_kept(name, content, caplog):
    run = RunDirectory(trained("trainer.stop_after_steps=6").path)
    before = run.settings(), run.meta().data, run.summary().best
    (RUN / name).write_bytes(content if name != "config.yaml" else content.strip(b"{"))
    damaged = (RUN / name).read_bytes()
    for _ in range(2):
        assert (run.settings(), run.meta().data, run.summary().best) == before
    assert (RUN / f"{name}.damaged").read_bytes() == damaged
    assert [name in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.parametrize("command", [(*TINY, "name=run"), ("resume", RUN)])
@pytest.mark.parametrize("name", FILES)
def test_a_paused_run_continues_exactly(name, command):
    run = trained("trainer.stop_after_steps=6")
    (RUN / name).write_bytes(b"")
    cli(*command)
    assert [resume["step"] for resume in run.meta["resumes"]] == [6]
    assert [change for change in run.meta["changes"] if change["key"] != "trainer.threads"] == []
    assert_same_run(run, trained(name="whole"))


@pytest.mark.parametrize("name", FILES)
def test_a_finished_run_predicts_restarts_and_stays_finished(name):
    before = trained().summary
    (RUN / name).write_text("")
    assert runner.load(RUN).evaluate()
    for command in (["predict", RUN, picture("a.jpg")], ["resume", RUN]):
        (RUN / name).write_text("")
        assert "Training" not in cli(*command).text
    after = SavedRun(RUN).summary
    assert [after[key] for key in ("status", "step", "best", "metrics")] == [
        before[key] for key in ("status", "step", "best", "metrics")
    ]
    (RUN / name).write_text("")
    assert "Training" in cli("resume", RUN, "restart=true").text


SWEEP = ("-m", *TINY, "trainer.max_steps=1", "optimizer=sgd,adam", "seed=0,1", "name=sweep")


@pytest.mark.parametrize("name", [*(f"optimizer=sgd,seed=0/{name}" for name in FILES), "sweep.json"])
def test_a_sweep_keeps_its_jobs_its_arms_and_its_scores(name):
    def arms():
        return {arm["label"]: arm["scores"] for arm in runner.compare("outputs/sweep").arms}

    once(cli)(*SWEEP)
    before = arms()
    Path("outputs/sweep", name).write_text("")
    assert arms() == before and before.keys() == {"optimizer=sgd", "optimizer=adam"}
    Path("outputs/sweep", name).write_text("")
    assert "Training" not in cli(*SWEEP).text and arms() == before
    if name == "sweep.json":
        assert "Training" not in cli("resume", "outputs/sweep").text


def test_a_rebuilt_summary_has_the_test_scores():
    before = train("data.test={_target_:support.parts.Points,size:9}", base=own()).summary
    (RUN / "summary.json").write_text("")
    after = runner.Run(RUN).summary
    assert (after["status"], after["metrics"]) == ("finished", before["metrics"]) and "test/loss" in after["metrics"]


def test_with_no_checkpoint_a_damaged_config_names_the_way_out():
    train("trainer.stop_after_minutes=1e-9")
    (RUN / "config.yaml").write_text("")
    assert "restart=true" in refused(*TINY, "name=run") and train("restart=true").summary["status"] == "finished"


@pytest.mark.parametrize("stop", [6, None])
def test_a_cut_history_is_said_and_its_last_row_returns(stop):
    overrides = ("trainer.log_every_steps=1", "monitor.metric=loss")
    whole = trained(*overrides, name="whole").rows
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
