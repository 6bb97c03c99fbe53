# @package _global_
# Five ways to order the training images.
equal_steps: true  # the subset samplers have shorter epochs, so every arm takes the steps of the longest

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      sampler: epoch,stream,epoch_subset,stream_subset,balanced
      seed: 0,1,2
