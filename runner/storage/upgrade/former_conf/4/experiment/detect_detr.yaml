# @package _global_
defaults:
- override /data: coco
- override /model: detr_resnet50
- override /optimizer: adamw
lr_scale: 0.025
model:
  pretrained: true
  options:
    auxiliary_loss: true
data:
  batch_size: 2
  image_size: 384
param_groups:
  freeze:
  - backbone
  lr_factors:
    task_head: 40
scheduler:
  warmup_fraction: 0.05
trainer:
  epochs: 6
  clip:
    threshold: 0.1
