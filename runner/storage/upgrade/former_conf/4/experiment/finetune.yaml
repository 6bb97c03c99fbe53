# @package _global_
defaults:
- override /data: image_folder
- override /model: resnet18
- override /optimizer: adamw
lr_scale: 0.5
model:
  pretrained: true
data:
  image_size: 192
scheduler:
  warmup_fraction: 0.15
task:
  label_smoothing: 0.1
trainer:
  epochs: 5
