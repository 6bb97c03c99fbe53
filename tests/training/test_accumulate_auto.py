import re
import shlex
import sys

import pytest
import torch
import yaml

from runner.setup import accumulation, rehearsal
from runner.training import hardware
from support import TINY_DETECTOR, assert_same_run, cli, train
from support.cards import hungry, set_room, take_room
from support.data import write_coco, write_files
from support.parts import own

AUTO = "trainer.accumulate=auto"


def chosen(run):
    return yaml.safe_load((run.path / "config.yaml").read_text())["trainer"]["accumulate"]


def follow_the_advice(run):
    words = shlex.split(re.search("To go on: (.*)", run.text)[1])
    return cli(*words[words.index("resume") :])


def test_it_equals_the_run_with_that_number_and_keeps_it_in_resume_fork_and_rerun():
    base = (*hungry(), "optimizer=adamw", "trainer.ema_decay=0.9", "task.mixup_alpha=1")
    set_room(5)  # 5 does not divide 12, so micro-batches of 4 are the largest.
    given = train("trainer.accumulate=3", base=base, name="given")
    run = train(AUTO, "trainer.stop_after_steps=3", base=base)
    assert chosen(run) == 3 and "4 image(s)" in run.meta["resolved"]["trainer.accumulate"]
    assert run.text.count("trainer.accumulate=auto chose 3") == 1 and "BatchNorm" in run.text

    set_room(100)
    assert_same_run(train(AUTO, base=base), given)
    assert not run.meta["changes"]
    cli("fork", run.path, "--at", 2, "name=fork", "--trust")
    cli("rerun", run.path, "name=again", "--trust")
    for name in ("fork", "again"):
        assert_same_run(type(run)(run.path.parent / name), given)


def test_a_smaller_card_splits_further_only_when_allowed_and_the_run_can_still_be_replayed():
    set_room(6)
    train(AUTO, "trainer.stop_after_steps=3", base=hungry())
    train("trainer.accumulate=2", "trainer.stop_after_steps=3", base=hungry(), name="by_hand")
    set_room(3)
    run = train(AUTO, base=hungry(), code=1)
    assert chosen(run) == 2 and "micro-batches of 6 image(s)" in run.text
    follow_the_advice(run)
    assert [list(change.values()) for change in run.meta["changes"]] == [["trainer.accumulate", 2, 4, 3]]
    assert_same_run(run, train("trainer.accumulate=4", "allow_changes=true", base=hungry(), name="by_hand"))

    set_room(100)
    whole = train("trainer.accumulate=2", base=hungry(), name="whole")
    assert cli("diff", run.path, whole.path, "--json", "--trust").json["first_step"] == 4


def test_a_batch_that_the_rehearsal_did_not_meet_is_answered_with_a_number(monkeypatch):
    set_room(6)
    monkeypatch.setattr("runner.jobs.scoring.Scorer.validate", lambda self: set_room(4) or {"val/top1": 0.5})
    run = train(AUTO, base=hungry(), code=1)
    monkeypatch.undo()
    assert run.summary["step"] == 4 and "trainer.accumulate=3 allow_changes=true" in run.text


@pytest.mark.parametrize(
    ("options", "overrides", "room", "expected"),
    [
        ((), (), 12, 1),
        (("eval_weight=2",), (), 12, 2),  # Evaluation's batch follows the micro-batch.
        ((), ("watch=greedy",), 12, 2),
        (("normed=false",), ("data.batch_size=7",), 6, 7),
        ((), ("trainer.freeze_bn=stats",), 1, 12),
    ],
)
def test_it_takes_the_fewest_that_fit(options, overrides, room, expected):
    write_files({"own/watch/greedy.yaml": "greedy: {_target_: support.cards.Greedy}\n"})
    set_room(room)
    run = train(AUTO, "trainer.max_steps=1", *overrides, base=hungry(*options))
    assert chosen(run) == expected and "is off" not in run.text


@pytest.mark.parametrize(
    ("options", "overrides", "room", "named"),
    [
        (("normed=false",), (AUTO,), 0, "data.image_size"),
        ((), (AUTO,), 1, "trainer.freeze_bn=stats"),
        (("eval_weight=1",), (AUTO, "data.eval_batch_size=8"), 6, "data.eval_batch_size=4"),
    ],
)
def test_when_nothing_fits_no_run_is_begun(options, overrides, room, named):
    set_room(room)
    run = train(*overrides, base=hungry(*options), code=1)
    assert named in run.text and "2.00 GiB" in run.text and not run.path.exists()


def test_without_it_each_lack_of_memory_names_its_own_key():
    set_room(6)
    in_a_step = train(base=hungry(), code=1).text
    assert AUTO in in_a_step and "eval_batch_size" not in in_a_step
    in_evaluation = train(base=hungry("weight=0", "eval_weight=1"), name="other", code=1).text
    assert "data.eval_batch_size=6" in in_evaluation and "accumulate" not in in_evaluation


def test_the_optimizers_state_counts_even_if_fp16_would_skip_the_first_steps(monkeypatch):
    real, states = rehearsal.take_step, []

    def noted(state, *more, **options):
        states.append(len(state.optimizer.inner.state))
        return real(state, *more, **options)

    monkeypatch.setattr(rehearsal, "take_step", noted)
    overrides = ("optimizer=rmsprop", "trainer.amp=fp16", "trainer.initial_loss_scale=1e30", "trainer.max_steps=1")
    train(AUTO, *overrides, base=own(val=3))
    assert states[0] == 0 and states[-1] == 4


@pytest.mark.parametrize(("usable", "expected"), [(150, 1), (125, 2), (21, 6)])
def test_it_leaves_a_tenth_of_a_gpu_free_if_it_can(monkeypatch, usable, expected):
    real = rehearsal.Rehearsal.run
    monkeypatch.setattr(rehearsal.Rehearsal, "run", lambda self, count: real(self, count) or 120 / count)
    monkeypatch.setattr(hardware, "usable_mb", lambda device: usable)
    set_room(100)
    problems = cli("check", *hungry(), AUTO, "--json").json["problems"]
    assert any(f"auto chose {expected}." in problem["message"] for problem in problems)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits a process's memory so.")
def test_on_a_cpu_it_stays_within_the_free_memory(monkeypatch):
    monkeypatch.setattr(accumulation, "free_mb", lambda: 800)  # It may take 560 MB of those.
    assert chosen(train(AUTO, "trainer.max_steps=1", "model._target_=support.cards.Vast", base=own(val=3))) == 3


def test_a_detector_is_rehearsed_on_its_widest_tallest_and_fullest_images():
    def document(sizes, counts):
        images = [{"id": n, "file_name": f"{n}.jpg", "width": w, "height": h} for n, (w, h) in enumerate(sizes, 1)]
        boxes = [(n, [2 * k, 2 * k, 12, 12]) for n, count in enumerate(counts, 1) for k in range(count)]
        objects = [{"id": k, "image_id": n, "category_id": 1, "bbox": box} for k, (n, box) in enumerate(boxes, 1)]
        return {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "thing"}]}

    sizes, counts = [(32, 32)] * 100, [1] * 100
    sizes[1], sizes[2], counts[4] = (64, 32), (32, 64), 7  # An even spread over the images has none of these.
    write_coco("set/train/_annotations.coco.json", document(sizes, counts), "set/train", 0)
    write_coco("set/val/_annotations.coco.json", document([(32, 32)], [1]), "set/val", 500)

    def padded(module, inputs):
        if type(module).__name__ == "Spy" and module.training:
            height, width = (max(image.shape[axis] for image in inputs[0]) for axis in (1, 2))
            take_room(len(inputs[0]) * height * width / 32**2 + max(len(one["boxes"]) for one in inputs[1]))

    set_room(22)  # Four padded images and the fullest one's objects need 23.
    write_files({"own/model/spy.yaml": "_target_: support.parts.Spy\n"})
    data = ("data=coco", "data.root=set", "data.image_size=32", "data.max_size=64", "data.batch_size=4")
    base = (
        "--config-dir",
        "own",
        "model=spy",
        *TINY_DETECTOR[:2],
        *data,
        "data.augment=none",
        "data.near_copies=false",
    )
    with torch.nn.modules.module.register_module_forward_pre_hook(padded):
        assert chosen(train(AUTO, "trainer.max_steps=1", base=base)) == 2


def test_ranks_take_the_split_of_the_smallest_card_and_one_rank_goes_on_with_as_many_images():
    set_room(100)
    set_room(2, rank=1)
    base = (*hungry(), AUTO)
    run = train("trainer.processes=2", "trainer.stop_after_steps=2", base=base)
    assert chosen(run) == 3
    assert train(base=base).summary["status"] == "finished" and chosen(run) == 6


def test_arms_that_chose_differently_stay_the_arms_that_were_asked_for_and_the_verdict_says_so():
    set_room(12)
    command = ("-m", *hungry("weight=1,2"), AUTO, "seed=0,1", "trainer.max_steps=1", "name=sweep")
    text = " ".join(cli(*command).text.split())
    assert "trainer.accumulate=2 gives all the same" in text
    arms = cli("compare", "outputs/sweep", "--json").json["arms"]
    assert sorted(arm["label"] for arm in arms) == ["model.weight=1", "model.weight=2"]
    assert "4 job(s) are over already" in cli(*command).text
