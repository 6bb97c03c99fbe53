# @package _global_
# Searches with Optuna. Add to the space on the command line, as in 'optimizer=choice(sgd,adamw)'.
defaults:
  - override /hydra/sweeper: optuna

strategy: search

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    n_jobs: 1  # trials asked for at once; raise it with a parallel launcher
    widen: [optimizer.weight_decay]  # the weight decays of the optimizers lie far apart
    sampler:
      seed: 0
    params:
      lr_scale: tag(log, interval(0.1, 10))
      optimizer.weight_decay: tag(log, interval(1e-5, 1e-2))
