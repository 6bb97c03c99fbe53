# @package _global_
strategy: study
tune:
  lr_factors:
  - 0.1
  - 0.3
  - 1
  - 3
  - 10
  seeds: 5
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: sgd,adam,adam_amsgrad,adamw,adamw_amsgrad
