# @package _global_
# The subset samplers take fewer steps an epoch. Set trainer.max_steps for equal budgets.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: epoch,stream,epoch_subset,stream_subset,balanced
      seed: 0,1,2
