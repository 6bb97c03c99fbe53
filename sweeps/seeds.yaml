# @package _global_
# Five seeds of one config, or of each arm that you add, as in model=small_cnn,mlp.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2,3,4
