"""Models as people write them."""

import pytest

import runner
from support import assert_same_run, assert_same_weights, cli, refused, train
from support.data import COLOURS, PHOTOS, photo_folder
from support.parts import odd


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("kind", ["lazy", "weight_norm", "spectral_norm"])
def test_trains_with_ema_resumes_and_evaluates(kind):
    base = (*odd(kind), "trainer.ema_decay=0.5", "monitor.metric=val_ema/loss")
    train("trainer.stop_after_steps=3", base=base)
    run = train(base=base)
    assert_same_run(run, train(base=base, name="whole"))
    assert cli("eval", run.path, "--trust", "--json").json["metrics"]["val/loss"] == run.summary["best"]["value"]
    assert run.rows != train("seed=1", base=base, name="other").rows


def test_a_lazy_model_starts_from_an_earlier_run_with_other_classes():
    base = (*odd("lazy"), *PHOTOS[:5], "trainer.channels_last=true")
    first = train(f"data.root={photo_folder('three')}", base=base, name="first").checkpoint("best")["model"]
    two = photo_folder("two", classes=dict(list(COLOURS.items())[:2]))
    second = train(f"data.root={two}", "init_from=outputs/first", "lr_scale=1e-30", base=base).weights
    assert_same_weights({"w": second["1.0.weight"]}, {"w": first["1.0.weight"]})
    assert second["2.weight"].shape == (2, 5)


def test_one_image_for_batchnorm_names_the_cause():
    assert "trainer.freeze_bn=stats" in refused(*odd("batchnorm"), "trainer.accumulate=12")
    assert train("trainer.accumulate=12", "trainer.freeze_bn=stats", base=odd("batchnorm")).summary["step"] == 8


@pytest.mark.parametrize("given", [{"trainer": {"epochs": 1}}, ["trainer.epochs=1"]])
def test_overrides_that_are_no_strings(given):
    with pytest.raises(runner.UserError, match=r"trainer\.epochs=1|unpack a list"):
        runner.train(given)
    with pytest.raises(runner.UserError, match="a string of its own"):
        runner.load(train().path).evaluate(given)


def test_frozen_weights_with_moving_statistics_are_warned_of():
    text = train("param_groups.freeze=[features]").text
    # Two convolutions of 72 and 576 weights, two norms of 16, and a head of 8 x 10 + 10.
    assert "trainer.freeze_bn=stats" in text and "Training 90 of 770 parameters" in text
    assert "Warning" not in train("param_groups.freeze=[features]", "trainer.freeze_bn=stats", name="still").text
