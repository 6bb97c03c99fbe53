# @package _global_
# Pascal VOC's XML files. data.root is the folder or zip that holds them and the images.
defaults:
  - _objects@data
  - _self_
  - override /task: detection
  - override /model: fasterrcnn_resnet18

data:
  _target_: runner.components.voc
  skip_unreadable: false   # leave out damaged or missing images, and count them
  split_by: null           # what chooses the held-out images: content or path; null is content, or as init_from's run did
  group_copies: true       # Roboflow's copies of one photograph stay on one side of a split that the runner makes
  drop_repeats: true       # an object that is written twice for an image counts once
