"""Differences are planted at a known step, stage and module, and `diff` must find all three."""

import re
import shutil
import zlib
from pathlib import Path

import pytest
import torch

import runner.api
from runner.training.tracing import Checksum
from support import TINY_DETECTOR, cli, refused, train, trained
from support.parts import own
from support.projects import contents

pytestmark = pytest.mark.quick


@pytest.fixture
def planted():
    """Trains 12 steps, with a row at every fourth."""
    base = (
        *own(val=6),
        "trainer.epochs=3",
        "model._target_=support.planted.Planted",
        "task=shifting",
        "optimizer=nudging",
    )
    for file, text in {
        "task/shifting": "support.planted.Shifting",
        "optimizer/nudging": "support.planted.Nudging\nlr: 0.1",
    }.items():
        Path(f"own/{file}.yaml").parent.mkdir()
        Path(f"own/{file}.yaml").write_text(f"_target_: {text}\n")
    return lambda name, *overrides, code=0: train(*overrides, base=base, name=name, code=code)


def diff(a, b):
    return cli("diff", a.path, b.path, "--json", "--trust")


def found(a, b):
    document = diff(a, b).json
    return document["first_step"], document["stage"], document["module"]


def replayed(result):
    return [(int(first), int(last)) for first, last in re.findall(r"Replaying steps (\d+) to (\d+)", result.err)]


def test_a_difference_is_found_in_each_stage_at_the_first_step_and_later(planted):
    plain = planted("plain")
    cases = [(("+model.fault=weights",), (0, "weights", "second"))]
    for step in (1, 7):
        cases += [
            ((f"+task.at={step}",), (step, "data", None)),
            (("+model.fault=forward", f"+model.at={step}"), (step, "forward", "valve")),
            (("+model.fault=gradient", f"+model.at={step}"), (step, "gradient", "valve")),
            ((f"+optimizer.at={step}",), (step, "update", "second")),
        ]
    cases += [
        (("+model.fault='weight gradient'", "+model.at=8"), (8, "gradient", "second")),
        (("+optimizer.at=12",), (12, "update", "second")),  # No logged gradient follows it.
        (("+optimizer.at=3", "+optimizer.shape=[1]", "watch=none"), (3, "update", "unused")),  # No row ever shows it.
        (("+model.fault=stateful", "+model.at=10"), (10, "forward", "valve")),
    ]
    for number, (overrides, expected) in enumerate(cases):
        assert found(plain, planted(number, *overrides)) == expected, overrides


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed=1", (0, "weights", "features.0")),
        ("model.widths=[8,4]", (0, "weights", "features.4")),
        ("task.mixup_alpha=1", (1, "data", None)),
        ("trainer.amp=bf16", (1, "forward", "features.0")),
        ("trainer.accumulate=2", (1, "forward", "features.1")),  # BatchNorm sees half of the batch.
        ("model.dropout=0.5", (1, "forward", "features.9")),
        ("task.label_smoothing=0.2", (1, "forward", None)),
        ("param_groups.freeze=[features.0]", (1, "gradient", "features.0")),
        ("lr_scale=0.5", (1, "update", "features.0")),
    ],
)
def test_a_changed_setting_is_traced_to_its_stage(override, expected):
    a, b = trained(), train(override, name="other")
    result = diff(a, b)
    assert tuple(result.json[key] for key in ("first_step", "stage", "module")) == expected
    assert list(result.json["settings"]) == [override.partition("=")[0]] and replayed(result) == [(1, 4), (1, 4)]


def test_identical_runs_need_no_replay_and_a_shorter_one_needs_none_of_its_own():
    whole, same = trained(), train("trainer.log_every_steps=3", "trainer.keep=none", name="same")
    result = diff(whole, same)
    assert (result.json["settings"], result.json["first_step"], replayed(result)) == ({}, None, [])
    result = diff(whole, train("trainer.stop_after_steps=5", name="short"))
    assert (result.json["steps"], result.json["first_step"], replayed(result)) == ([8, 5], None, [(1, 5)])
    assert "identical through step 5" in result.err


def test_a_fork_parts_after_its_step_and_the_shared_steps_are_replayed_once():
    parent = train("trainer.epochs=4")
    cli("fork", parent.path, "--at", 13, "lr_scale=0.3", "name=branch")
    before = contents(Path("outputs"))
    document = runner.api.diff(parent.path, "outputs/branch")
    assert (document["first_step"], document["stage"], document["settings"]) == (14, "update", {"lr_scale": [1, 0.3]})
    result = cli("diff", parent.path, "outputs/branch")
    assert replayed(result) == [(1, 10), (11, 16), (11, 16)] and "after step 14" in result.out
    assert contents(Path("outputs")) == before


def test_a_diverged_run_is_compared_up_to_its_last_step(planted):
    plain = planted("plain")
    poisoned = planted("poisoned", "+data.train.poisoned=27", code=1)  # The second batch holds this sample.
    assert poisoned.summary["step"] == 2 and found(plain, poisoned) == (2, "data", None)
    assert found(poisoned, poisoned) == (None, None, None)


def test_other_data_is_named(planted):
    document = diff(planted("a"), planted("b", "data.train.size=36")).json
    assert (document["inputs"], document["steps"], document["stage"]) == (["data (train)"], [12, 9], "data")


def test_a_run_that_does_not_replay_gives_no_step(planted):
    a, b = planted("a"), planted("b", "+optimizer.at=7")
    assert "--trust" in refused("diff", a.path, b.path)
    Path("edited").touch()
    result = cli("diff", a.path, b.path, "--trust", "--json", code=2)
    assert not result.out and "cannot be verified" in result.err and "first differ at step 8" in result.err
    assert "optimizer.at" in result.err


def test_two_ranks_see_the_same_batch_as_one(planted):
    one, two = planted("one", "trainer.epochs=1"), planted("two", "trainer.epochs=1", "trainer.processes=2")
    # Only the order of addition differs. On some CPUs that of a matrix product depends on its number of rows.
    assert found(one, two)[:2] in [(1, "gradient"), (1, "forward")]


def test_detectors_are_compared():
    a, b = trained(base=TINY_DETECTOR), train("lr_scale=0.5", base=TINY_DETECTOR, name="other")
    assert found(a, b)[:2] == (1, "update")


def test_what_is_no_run_is_refused():
    run = trained()
    assert "holds no run" in refused("diff", run.path, "outputs")
    shutil.copytree(run.path, "empty", ignore=shutil.ignore_patterns("checkpoints", "metrics.jsonl", "summary.json"))
    assert "no step" in refused("diff", run.path, "empty")


def test_a_checksum_does_not_depend_on_how_the_batch_was_split():
    batch = torch.randn(6, 3, 2, 2)
    whole = Checksum().extended(batch.contiguous(memory_format=torch.channels_last))
    assert whole == (batch.nbytes, zlib.crc32(batch.numpy().tobytes()))
    assert whole == Checksum().extended(batch[:2]).extended(batch[2:])
    assert whole == Checksum().extended(batch[:4]).joined(Checksum().extended(batch[4:]))
