# @package _global_
# A study with a list of lrs. Every optimizer then runs at its best lr on fresh seeds, which alone decide.
strategy: study

tune:
  lr_factors: [0.1, 0.3, 1, 3, 10]  # times the optimizer's own lr and lr_scale
  widenings: 2                      # more trials past a best lr at an end of this list, unless you type the list
  seeds: 5                          # fresh ones, counted on from `seed`

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer: sgd,adam,adam_amsgrad,adamw,adamw_amsgrad
