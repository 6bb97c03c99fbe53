# @package _global_
# COCO-format labels. data.root is enough for the usual layouts, and other formats of boxes are recognised.
defaults:
  - _objects@data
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
  skip_unreadable: false   # leave out damaged or missing images, and count them
  split_by: null           # what chooses the held-out images: content or path; null is content, or as init_from's run did
  group_copies: true       # Roboflow's copies of one photograph stay on one side of a split that the runner makes
  drop_repeats: true       # in the other formats, an object that is written twice for an image counts once
