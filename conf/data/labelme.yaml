# @package _global_
# LabelMe's JSON files. data.root is the folder or zip that holds them.
defaults:
  - _object_files@data
  - _self_
  - override /task: detection
  - override /model: fasterrcnn_resnet18

data:
  _target_: runner.components.labelme
