# @package _global_
# All five optimizers, each at its own default lr. fair_optimizers tunes the lrs first.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: sgd,adam,adam_amsgrad,adamw,adamw_amsgrad
      seed: 0,1,2
