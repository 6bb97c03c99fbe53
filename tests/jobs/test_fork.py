"""A fork is held against its parent, and against a run that was paused at the step and resumed with the change."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import runner
from runner.training import loop
from support import TINY, TINY_DETECTOR, Process, SavedRun, assert_same_run, cli, refused, train, trained
from support.formats import failing_each_write, fixture
from support.projects import PROJECT, contents, edit_the_code, mend_a_label, own_modules, project  # noqa: F401
from support.sweeps import jobs

HARD = (
    "trainer.amp=fp16",
    "trainer.initial_loss_scale=1e6",
    "trainer.ema_decay=0.9",
    "task.mixup_alpha=0.5",
    "model.dropout=0.3",
    "optimizer=adamw",
    "trainer.epochs=3",
    "trainer.log_every_steps=3",
    "data.eval_subset=50",
)


def fork(parent, step, *changes, name="fork", code=0):
    result = cli("fork", parent.path, "--at", step, *changes, f"name={name}", code=code)
    return SavedRun(Path("outputs", name).absolute(), result.text)


def paused_and_changed(settings, step, *changes, base=TINY, name="paused"):
    run = train(*settings, f"trainer.stop_after_steps={step}", base=base, name=name)
    cli("resume", run.path, *changes, "allow_changes=true")
    return run


@pytest.mark.parametrize("step", [0, 5, 12])
def test_with_no_change_it_equals_its_parent(step):
    parent = trained(*HARD)
    before = contents(parent.path)
    child = fork(parent, step)
    assert_same_run(child, parent)
    assert contents(parent.path) == before and not (child.path / ".replays").exists()
    assert (child.meta["origin"]["run"], child.meta["origin"]["step"]) == (str(parent.path), step)


@pytest.mark.parametrize(
    "changes", ["lr_scale=0.3 monitor.metric=val/loss seed=3", "trainer.amp=bf16 trainer.epochs=4"]
)
def test_with_a_change_it_equals_a_run_that_was_paused_there(changes):
    child = fork(trained(*HARD), 7, *changes.split())
    assert_same_run(child, paused_and_changed(HARD, 7, *changes.split()))
    assert child.rows != trained(*HARD).rows
    assert {(change["key"], change["step"]) for change in child.meta["changes"]} >= {(changes.partition("=")[0], 7)}


def test_a_detector_with_workers():
    settings = ("data.augment=strong", "data.workers=1", "trainer.keep=none")
    child = fork(train(*settings, base=TINY_DETECTOR), 2, "lr_scale=0.3", "trainer.keep=last")
    assert_same_run(child, paused_and_changed(settings[:1], 2, "lr_scale=0.3", base=TINY_DETECTOR))


def test_two_ranks():
    resumed = train(*HARD, "trainer.processes=2", "trainer.epochs=2", "trainer.stop_after_steps=5")
    parent = SavedRun(shutil.copytree(resumed.path, Path("outputs/parent"), ignore=shutil.ignore_patterns("*.pt")))
    cli("resume", resumed.path, "lr_scale=0.3", "allow_changes=true")
    assert_same_run(fork(parent, 5, "lr_scale=0.3"), resumed)
    assert_same_run(fork(resumed, 5, name="same"), resumed)


def test_it_replays_from_the_nearest_checkpoint_and_keeps_an_earlier_best(steps):
    parent = train("trainer.epochs=3", "trainer.keep=all", "monitor.metric=val/loss", "monitor.mode=max")
    assert parent.summary["best"]["step"] == 4
    steps.clear()
    assert_same_run(fork(parent, 10), parent)
    assert steps == [9, 10, 11, 12, 11, 12]  # The replay goes on to the row of step 12, which checks it.


def test_a_replay_that_differs_is_refused_and_timings_do_not_count():
    parent = trained()
    file = parent.path / "metrics.jsonl"
    rows = [json.loads(line) | {"perf/images_per_s": 1.0} for line in file.read_text().splitlines()]
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert json.loads((fork(parent, 5).path / "metrics.jsonl").read_text().splitlines()[0]) == rows[0]
    rows[0]["train/loss"] += 1e-6
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    text = fork(parent, 5, name="other", code=2).text
    assert "step 4" in text and "train/loss" in text and not Path("outputs/other").exists()
    assert "No branch could start" in fork(parent, 5, "lr_scale=1,2", name="other", code=2).text


def test_a_fork_of_a_fork_whose_parent_is_gone():
    parent = trained()
    first = fork(parent, 2, "lr_scale=0.5", "trainer.keep=none", name="first")
    shutil.rmtree(parent.path)
    second = fork(first, 5, "lr_scale=2", "trainer.keep=last")
    expected = train("trainer.stop_after_steps=2", name="expected")
    cli("resume", expected.path, "lr_scale=0.5", "allow_changes=true", "trainer.stop_after_steps=3")
    cli("resume", expected.path, "lr_scale=2", "allow_changes=true")
    assert_same_run(second, expected)
    assert second.meta["origin"]["root"] == str(parent.path)

    shutil.rmtree(first.path)
    origin = second.meta["origin"]
    cli("resume", second.path, "restart=true")
    assert_same_run(second, expected)
    assert second.meta["origin"] == origin
    assert cli("eval", second.path, "--json").json["metrics"]["val/top1"] == second.summary["best"]["value"]
    cli("rerun", second.path, "name=anew")
    assert_same_run(SavedRun(Path("outputs/anew")), train("lr_scale=2", name="plain"))


def test_before_its_parents_change_it_goes_on_without_that():
    child = fork(paused_and_changed((), 6, "lr_scale=0.5"), 3)
    assert_same_run(child, trained())
    assert "lr_scale=0.5 at step 6" in child.text and not child.meta["changes"]


def test_another_optimizer_starts_with_no_state():
    parent = trained()
    child = fork(parent, 4, "optimizer=adamw", "trainer.stop_after_steps=1")
    assert {int(state["step"]) for state in child.checkpoint()["optimizer"]["state"].values()} == {1}
    assert "with optimizer=adamw." in child.text
    cli("resume", child.path)
    assert_same_run(fork(child, 6, name="again"), child)


def test_a_diverged_parent():
    parent = train("lr_scale=1e30", "scheduler=constant", code=1)
    last = parent.summary["step"]
    assert f"0 to {last - 1}" in fork(parent, last, code=2).text
    assert_same_run(fork(parent, 0, "lr_scale=1"), train("scheduler=constant", name="plain"))


def test_at_the_start_it_takes_another_loss_scale():
    assert_same_run(
        fork(trained(*HARD), 0, "trainer.initial_loss_scale=8"),
        train(*HARD, "trainer.initial_loss_scale=8", name="low"),
    )


def test_a_parent_that_is_still_training(monkeypatch):
    take_step = loop.take_step

    def forking(state, *arguments):
        if state.progress.step == 6:
            monkeypatch.setattr(loop, "take_step", take_step)
            fork(SavedRun(Path("outputs/run")), 3)
        return take_step(state, *arguments)

    monkeypatch.setattr(loop, "take_step", forking)
    assert_same_run(train(), SavedRun(Path("outputs/fork")))


def test_a_run_of_an_earlier_format():
    parent = SavedRun(fixture(1) / "classifier")
    before = contents(parent.path)
    child = fork(parent, 6, "output_root=outputs")
    assert contents(parent.path) == before
    cli("resume", parent.path)
    assert_same_run(child, parent)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("--at 9", "0 to 8"),
        ("--at -1", "0 to 8"),
        ("--at 4 data.batch_size=8", "data.batch_size"),
        ("--at 4 model.widths=[4]", "model.widths"),
        ("--at 4 init_from=outputs/run", "init_from"),
        ("--at 4 trainer.ampp=bf16", "trainer.amp"),
        ("--at 4 sweeps=seeds", "sweeps"),
        ("--at 4 name=run restart=true", "another name"),
        ("--at 4 name=run/inside", "another name"),
        ("--at 8 lr_scale=0.3", "no step left"),
        ("--at 6 trainer.epochs=1", "ends at step 4"),
        ("--at 6 trainer.max_steps=6", "ends at step 6"),
        ("--at 8 data.crop_padding=2", "no step left"),
    ],
)
def test_a_refusal_leaves_nothing_behind(arguments, named):
    parent = trained()
    before = contents()
    assert named in refused("fork", parent.path, *arguments.split())
    assert contents() == before and list(Path("outputs").iterdir()) == [Path("outputs/run")]


def test_a_repeated_command_finds_its_fork_and_no_other_run():
    parent = trained()
    command = ("fork", parent.path, "--at", 4, "lr_scale=0.3")
    cli(*command, "trainer.stop_after_steps=1")
    cli(*command)
    child = SavedRun(Path("outputs/run-at4,lr_scale=0.3"))
    assert [resume["step"] for resume in child.meta["resumes"]] == [4, 5]
    assert "not a fork" in refused("fork", parent.path, "--at", 5, "lr_scale=0.3", f"name={child.path.name}")
    (child.path / "checkpoints/last.pt").write_bytes(b"")
    assert "restart=true" in refused("resume", child.path, "trainer.epochs=3", "allow_changes=true")


def test_killed_at_any_write_and_repeated():
    small = ("data.eval_subset=10", "trainer.steps_per_epoch=2")
    parent = trained(*small)
    whole = fork(parent, 3, "lr_scale=0.3", name="whole")
    Path("forks").mkdir()
    command = ("fork", parent.path, "--at", 3, "lr_scale=0.3", "name=fork", "output_root=forks")
    kills = 0
    for kills, _ in enumerate(failing_each_write(Path("forks"), lambda: cli(*command)), 1):
        child = SavedRun(Path("forks/fork"))
        can_resume = (child.path / "config.yaml").exists()
        cli(*(("resume", child.path) if can_resume and kills % 2 else command))
        assert_same_run(child, whole)
        if len(child.meta["resumes"]) > 1:  # It had started, and from there on it is a run like any other.
            break
    assert kills > 10


def test_an_interrupted_replay_goes_on_where_it_was(monkeypatch, steps):
    parent, take_step = trained(), loop.take_step

    def interrupting(state, *arguments):
        if state.progress.step == 1:
            signal.raise_signal(signal.SIGTERM)
        return take_step(state, *arguments)

    monkeypatch.setattr(loop, "take_step", interrupting)
    child = fork(parent, 4, code=128 + signal.SIGTERM)
    shutil.move(parent.path, "gone")
    steps.clear()
    cli(*shlex.split(child.text.rpartition("To continue: ")[2].splitlines()[0])[3:])
    assert steps == [3, 4, 5, 6, 7, 8]
    assert_same_run(child, SavedRun(Path("gone")))


def test_own_code_needs_trust_and_a_stale_parent_is_refused(project):  # noqa: F811
    parent = train("optimizer=mine", "trainer.epochs=2", "trainer.keep=none", base=PROJECT)
    assert "--trust" in fork(parent, 1, code=2).text
    plain = fork(parent, 1, "optimizer=sgd", "--trust", name="plain")
    assert all(change["key"].startswith("optimizer.") for change in plain.meta["changes"])
    assert "--trust" in fork(plain, 1, code=2).text  # Its first step would run that code.
    edit_the_code()
    assert "descent.rates" in fork(parent, 1, "--trust", code=2).text
    assert "differs" in fork(parent, 1, "--trust", "allow_changes=true", code=2).text
    edit_the_code(1)
    mend_a_label()
    assert "data fingerprint" in fork(parent, 1, "--trust", "allow_changes=true", code=2).text
    assert (
        "redo_stale" in refused("resume", plain.path, "redo_stale=true", "--trust")
        and not Path("outputs/fork").exists()
    )


class Rows:
    steps: list[int] = []  # noqa: RUF012

    def log(self, step, metrics):
        self.steps.append(step)

    def close(self, status):
        pass


def test_a_logger_gets_the_whole_curve():
    child = runner.fork(runner.train(*TINY), f"+logger.rows._target_={__name__}.Rows", at=6)
    assert Rows.steps == [row["step"] for row in child.history] == [4, 8]
    assert child.summary["status"] == "finished"


def test_on_wandb_it_is_a_run_of_its_own_with_each_row_once(server):
    Process(*TINY, "logger=wandb", "logger.wandb.name=first", "name=run").finish()
    Process("fork", "outputs/run", "--at", 6, "name=fork").finish()
    parent, child = (SavedRun(Path("outputs", name)).meta for name in ("run", "fork"))
    assert len(server.runs) == 2 and server.steps(child["wandb"]["id"]) == [4, 8]
    assert child["origin"]["wandb"] == parent["wandb"]["id"] != child["wandb"]["id"]
    assert child["wandb"]["name"] == "fork"
    named = server.config(child["wandb"]["id"])["fork"]
    assert named == {"parent": "run", "parent_id": parent["wandb"]["id"], "step": child["origin"]["step"]}


def test_branches_replay_their_past_once_and_end_in_a_verdict(steps):
    parent = trained()
    steps.clear()
    verdict = runner.fork(parent.path, "lr_scale=1,0.3", "name=sweep", at=4)
    assert steps == [1, 2, 3, 4, *[5, 6, 7, 8] * 2] and len(verdict.arms) == 2
    assert_same_run(jobs()["lr_scale=1"], parent)
    assert_same_run(jobs()["lr_scale=0.3"], paused_and_changed((), 4, "lr_scale=0.3"))
    assert not Path("outputs/sweep/.replays").exists()


def test_a_sweep_is_forked_job_by_job_and_resumes_without_its_parents():
    cli("-m", *TINY, "seed=0,1", "name=seeds")
    before = contents("outputs/seeds")
    assert "one at a time" in refused("fork", "outputs/seeds", "--at", 3, "seed=7")
    cli("fork", "outputs/seeds", "--at", 3, "trainer.amp=fp32,bf16", "name=sweep", "trainer.stop_after_steps=1")
    assert contents("outputs/seeds") == before
    shutil.move("outputs/seeds", "gone")
    assert "fork" in refused("rerun", "outputs/sweep")
    cli("resume", "outputs/sweep")
    assert len(jobs()) == 4
    for seed in (0, 1):
        assert_same_run(jobs()[f"seed={seed},trainer.amp=fp32"], SavedRun(Path(f"gone/seed={seed}")))
    assert [arm["n"] for arm in runner.compare("outputs/sweep").arms] == [2, 2]


def test_branches_that_have_logged_nothing_since_they_parted_are_different_parents():
    fork(trained(), 1, "lr_scale=1,0.3", name="first")
    cli("fork", "outputs/first", "--at", 3, "name=sweep")
    for name, job in jobs("outputs/first").items():
        assert_same_run(jobs()[name], job)
