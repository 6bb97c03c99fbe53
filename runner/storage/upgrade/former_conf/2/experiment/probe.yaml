# @package _global_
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
  resize: auto
task:
  label_smoothing: 0.1
trainer:
  probe: true
  epochs: 20
  eval_every_epochs: 20
