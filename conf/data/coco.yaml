# @package _global_
# COCO-format labels. data.root is enough for the usual layouts, and other formats of boxes are recognised.
defaults:
  - _object_files@data
  - _self_
  - override /task: detection
  - override /model: fasterrcnn_resnet18

data:
  _target_: runner.components.coco
  train_annotations: null  # JSON files, where the layout does not tell
  val_annotations: null
  test_annotations: null
  images: null             # the folder that their file names are relative to
  keypoint_sigmas: null    # OKS sigma of each keypoint; null: COCO's for 17 keypoints, else 0.05
