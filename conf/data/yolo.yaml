# @package _global_
# YOLO or Darknet labels. data.root is their folder, zip or YAML file.
defaults:
  - _object_files@data
  - _self_
  - override /task: detection
  - override /model: fasterrcnn_resnet18

data:
  _target_: runner.components.yolo
  keypoint_sigmas: null    # OKS sigma of each keypoint; null: COCO's for 17 keypoints, else 0.05
