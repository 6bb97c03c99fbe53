# @package _global_
# Does 16-bit training cost accuracy?
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      trainer.amp: fp32,bf16,fp16
      seed: 0,1,2
