# @package _global_
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: epoch,stream,epoch_subset,stream_subset,balanced
      seed: 0,1,2
