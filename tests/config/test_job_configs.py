import random

import pytest
from hydra.types import RunMode
from omegaconf import OmegaConf

from runner.config.compose import Composer, chosen_options, resolve
from runner.config.job_configs import JobConfigs

pytestmark = pytest.mark.quick

CHOICES = [
    ["optimizer=adamw", "optimizer=sgd", "optimizer={lr:3}"],
    ["optimizer.lr=0.5", "~optimizer.weight_decay", "++optimizer.other=[1,2]"],
    ["data=shapes", "model=mlp", "experiment=fashion_mnist", "logger=[none,tensorboard]"],
    ["seed=3", "+data.extra=${seed}", "notes=${hydra:job.config_name}", "notes=${now:%f}"],
    ["trainer.clip={threshold:2}", "trainer=bf16", "++trainer.amp=fp16"],
]


def test_a_job_is_what_hydra_would_compose():
    composer, draw = Composer(), random.Random(0)
    sweep = composer.compose(["+stamp=${now:%f}"], RunMode.MULTIRUN)
    assert OmegaConf.select(sweep, "stamp")
    jobs = JobConfigs(composer, sweep)
    for _ in range(12):
        overrides = [draw.choice(options) for options in draw.sample(CHOICES, draw.randint(0, 5))]
        ours, theirs = jobs.of(overrides), composer.hydra.config_loader.load_sweep_config(sweep, overrides)
        assert (resolve(ours), chosen_options(ours)) == (resolve(theirs), chosen_options(theirs)), overrides
    with pytest.raises(Exception, match="Could not override 'sead'"):
        jobs.of(["sead=1"])
