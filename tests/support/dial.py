"""A command for sweeps whose scores are a known function of their settings."""

from support.data import write_files
from support.parts import own

ONLY_THE_LR = "tune.space.optimizer.weight_decay=null"


def dial(*overrides):
    write_files({"own/task/dial.yaml": "_target_: support.parts.Dial\nskill: 0.0\nbest_lr: null\n"})
    short = ("task=dial", "trainer.epochs=1", "data.batch_size=16", "scheduler=constant", "name=sweep")
    return (*own(val=3), "model._target_=support.parts.Knob", "optimizer.momentum=0", *short, *overrides)
