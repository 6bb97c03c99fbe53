# @package _global_
# Pascal VOC's XML files. data.root is the folder or zip that holds them and the images.
defaults:
  - _object_files@data
  - _self_
  - override /task: detection
  - override /model: fasterrcnn_resnet18

data:
  _target_: runner.components.voc
