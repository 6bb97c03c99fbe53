# @package _global_
# How many times fewer steps does each arm need than the first? Give the arms, as in optimizer=adamw,muon.
defaults:
  - study
  - override /scheduler: wsd
  - _self_

strategy: speedup
equal_steps: true  # a length in epochs becomes the steps of the workload's longest arm

speedup:
  budgets: [0.125, 0.25, 0.5, 1]  # fractions of the length, which trainer.epochs or trainer.max_steps gives

tune:
  trials: 8  # for each arm and workload, at the full length

decide:
  seeds: [5]

scheduler:
  warmup_fraction: 0.05  # of the full length, so it takes the same steps at every budget
