# @package _global_
defaults:
- override /hydra/sweeper: optuna
strategy: search
hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      lr_scale: tag(log, interval(0.1, 10))
      optimizer.weight_decay: tag(log, interval(1e-5, 1e-2))
