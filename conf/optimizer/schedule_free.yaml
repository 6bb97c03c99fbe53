# @package _global_
# Schedule-free AdamW. It averages its weights in place of decaying the lr, so it chooses the constant schedule.
defaults:
  - _self_
  - override /scheduler: constant

optimizer:
  _target_: runner.components.ScheduleFreeAdamW
  lr: 0.01
  betas: [0.9, 0.999]
  eps: 1.0e-8
  weight_decay: 0.01  # decoupled
scheduler:
  warmup_fraction: 0.05
