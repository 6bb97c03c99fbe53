"""A saved command needs --trust exactly where it could compose foreign code."""

import pytest

from runner.config.overrides import prepare
from runner.config.trust import foreign_overrides

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "override",
    [
        "optimizer=sgd,adam+amsgrad",
        "logger=[wandb,tensorboard]",
        "seed=range(3)",
        "lr_scale=tag(log,interval(0.1,10))",
        "data.root=C:\\photos of mine",
        "notes=costs ${price}",
        "model.options={box_score_thresh:0.1}",
        "model.options.bbox_reg_weights=[20,20,10,10]",
        "task.class_weights={cat:2}",
        "tune.space.lr_scale=[0.1,10]",
        "data.transforms=[],[{_target_:torchvision.transforms.v2.RandomGrayscale}]",
        "hydra/launcher=joblib",
    ],
)
def test_plain_overrides(override):
    assert foreign_overrides(prepare([override], sweeping=True)) == []


@pytest.mark.parametrize(
    "override",
    [
        "model._target_=mine.Net",
        "model._target_=runner.components.mlp,mine.Net",
        "+data.train={_target_:mine.Set}",
        "+data.transforms=[{_target_:mine.Blur}]",
        "+model._args_=[1]",
        "model={_target_:mine.Net}",
        "model=../mine",
        "+model@data=mine",
        "+logger/mine=file",
        "+mine=file",
        "model.name=resnet18,'hf-hub:someone/net'",
        "model.name=${notes}",
        "seed=${oc.env:SEED}",
        "model.options={pretrained_cfg:{file:a}}",
        "+hydra.callbacks.mine=x",
        "hydra/launcher=submitit_slurm",
        "seed=[1",
    ],
)
def test_foreign_overrides(override):
    assert foreign_overrides([override]) == [override]
