"""trainer.epochs=auto, on epochs of four steps."""

import pytest

from support import TINY, assert_same_run, cli, refused, train, trained

pytestmark = pytest.mark.quick

AUTO = (*TINY, "trainer.epochs=auto", "trainer.eval_every_epochs=auto", "trainer.auto_length.epochs=2")
AT_LEAST_13, AT_MOST_3 = "trainer.auto_length.min_steps=13", "trainer.auto_length.max_steps=3"


def evaluated_steps(run):
    return [row["step"] for row in run.rows if "val/top1" in row]


@pytest.mark.parametrize(
    ("overrides", "evaluated", "bound"),
    [
        ([AT_LEAST_13], [7, 13], "min_steps=13"),
        ([AT_MOST_3], [2, 3], "max_steps=3"),
        (["trainer.auto_length.min_steps=8", "trainer.auto_length.max_steps=8"], [4, 8], None),
        ([AT_LEAST_13, "trainer.eval_every_epochs=1"], [4, 8, 12, 13], "min_steps=13"),
        ([AT_LEAST_13, "trainer.eval_every_steps=5"], [5, 10, 13], "min_steps=13"),
        ([AT_LEAST_13, "trainer.epochs=2"], [4, 8], None),
        ([AT_MOST_3, "trainer.max_steps=9"], [4, 8, 9], None),
    ],
)
def test_the_bounds_set_the_length_and_the_evaluations_unless_the_user_does(overrides, evaluated, bound):
    run = trained(*overrides, base=AUTO)
    assert (run.summary["step"], evaluated_steps(run)) == (evaluated[-1], evaluated)
    assert ("Set trainer.epochs" in run.text) == bool(bound)
    if bound:
        assert bound in run.text and bound in run.meta["resolved"]["trainer.epochs"]


def test_it_is_the_run_of_that_many_steps_and_resumes_forks_and_is_repaired_as_one():
    plain = train("trainer.max_steps=13", "trainer.eval_every_steps=7", name="plain")
    train(AT_LEAST_13, "trainer.stop_after_steps=9", base=AUTO)
    run = train(AT_LEAST_13, base=AUTO)
    assert_same_run(run, plain)
    assert not run.meta["changes"]

    assert "ends at step 13" in refused("fork", run.path, "--at", 13, "lr_scale=2")
    (run.path / "summary.json").write_text("")
    assert "nothing was trained" in cli("resume", run.path).text


def test_a_run_that_is_paused_past_its_epochs_is_not_repaired_as_finished():
    run = train(AT_LEAST_13, "trainer.stop_after_steps=9", base=AUTO)
    (run.path / "summary.json").write_text("")
    cli("resume", run.path)
    assert run.summary["step"] == 13


@pytest.mark.charts
def test_a_job_of_automatic_length_is_evaluated_in_a_sweep_as_it_is_alone():
    flat = ("scheduler=constant", "scheduler.warmup_steps=0", AT_LEAST_13)
    sweep = train("-m", *flat, "trainer.epochs=auto,5", base=AUTO, name="sweep")
    jobs = [type(sweep)(file.parent) for file in sweep.path.glob("*/summary.json")]
    assert sorted(map(evaluated_steps, jobs)) == [[4, 8, 12, 16, 20], [7, 13]]


def test_crossed_bounds_are_refused():
    assert "trainer.auto_length.min_steps=13" in refused(*AUTO, AT_LEAST_13, AT_MOST_3)
