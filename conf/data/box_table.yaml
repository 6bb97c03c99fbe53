# @package _global_
# A table with a row for each box, or Hugging Face's metadata.jsonl or Parquet files with objects.
defaults:
  - _object_files@data
  - _self_
  - override /task: detection
  - override /model: fasterrcnn_resnet18

data:
  _target_: runner.components.box_table
  images: null             # the folder of the images; null searches beside the table
  file_column: null        # null finds the columns by their usual names
  label_column: null
  box_format: xywh         # of a box that is written as one list: xywh or xyxy
