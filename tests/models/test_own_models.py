"""Models as people write them."""

import pytest
from torch import nn

import runner
from runner.models.batchnorm import freeze_statistics_with_weights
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


@pytest.mark.parametrize(
    ("overrides", "moving"),
    [
        (["param_groups.freeze=[all_but_head]"], []),
        (["param_groups.freeze=[features.0,features.1]"], ["features.5"]),
        (["param_groups.freeze=[all_but_head]", "trainer.freeze_bn=none"], ["features.1", "features.5"]),
    ],
)
def test_frozen_layers_keep_their_statistics(overrides, moving):
    run = train(*overrides, "trainer.ema_decay=0.5")
    means = {name.removesuffix(".running_mean"): value for name, value in run.weights.items() if "running_mean" in name}
    assert [name for name, mean in means.items() if mean.any()] == moving and "Warning" not in run.text


def test_a_norm_without_weights_goes_by_the_block_around_it():
    frozen, trained = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)) for _ in range(2))
    freeze_statistics_with_weights(model := nn.Sequential(frozen.requires_grad_(False), trained))
    model.train()
    assert (frozen[1].training, trained[1].training) == (False, True)
