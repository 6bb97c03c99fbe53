# @package _global_
# YOLO or Darknet labels. data.root is their folder, zip or YAML file.
defaults:
  - _objects@data
  - _self_
  - override /task: detection
  - override /model: fasterrcnn_resnet18

data:
  _target_: runner.components.yolo
  keypoint_sigmas: null    # OKS sigma of each keypoint; null: COCO's for 17 keypoints, else 0.05
  skip_unreadable: false   # leave out damaged or missing images, and count them
  split_by: null           # what chooses the held-out images: content or path; null is content, or as init_from's run did
  group_copies: true       # Roboflow's copies of one photograph stay on one side of a split that the runner makes
  drop_repeats: true       # an object that is written twice for an image counts once
