# @package _global_
# Tunes every arm equally, and then decides on fresh seeds. Give the arms, as in optimizer=sgd,adamw,muon.
defaults:
  - decide
  - _self_

strategy: study

tune:
  trials: 16  # for each arm; all run a third of the schedule, and three eighths finish
  space:      # each key's lowest and highest factor of the arm's own value; null takes a key out
    lr_scale: [0.1, 10]
    optimizer:
      weight_decay: [0.1, 10]
