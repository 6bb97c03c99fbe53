# @package _global_
defaults:
- _objects@data
- _self_
- override /task: detection
- override /model: fasterrcnn_resnet18
data:
  _target_: runner.components.voc
  skip_unreadable: false
  split_by: null
  group_copies: true
  drop_repeats: true
