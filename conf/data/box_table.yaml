# @package _global_
# A table with a row for each box, or Hugging Face's metadata.jsonl or Parquet files with objects.
defaults:
  - _objects@data
  - _self_
  - override /task: detection
  - override /model: fasterrcnn_resnet18

data:
  _target_: runner.components.box_table
  images: null             # the folder of the images; null searches beside the table
  file_column: null        # null finds the columns by their usual names
  label_column: null
  box_format: xywh         # of a box that is written as one list: xywh or xyxy
  skip_unreadable: false   # leave out damaged or missing images, and count them
  split_by: null           # what chooses the held-out images: content or path; null is content, or as init_from's run did
  group_copies: true       # Roboflow's copies of one photograph stay on one side of a split that the runner makes
  drop_repeats: true       # an object that is written twice for an image counts once
