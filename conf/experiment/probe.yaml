# @package _global_
# A linear head on a frozen backbone, for a folder of photographs. Set data.root.
defaults:
  - override /data: image_folder
  - override /model: dinov2_small
  - override /optimizer: adamw

model:
  pretrained: true
data:
  augment: none
  image_size: auto
  eval_crop: auto
task:
  label_smoothing: 0.1
trainer:
  probe: true
  epochs: 20
  eval_every_epochs: 20
