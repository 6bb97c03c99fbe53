# @package _global_
defaults:
- _objects@data
- _self_
- override /task: detection
- override /model: fasterrcnn_resnet18
data:
  _target_: runner.components.shapes
  image_size: 128
  train_images: 96
  val_images: 24
  test_images: 0
