# @package _global_
defaults:
- override /data: coco
- override /model: fasterrcnn_resnet50_fpn
- override /optimizer: sgd_coco
- override /scheduler: multistep
model:
  pretrained: IMAGENET1K_V1
data:
  batch_size: 16
  image_size: 800
  max_size: 1333
  scale_range:
  - 1.0
  - 1.0
  cache_mb: 0
sampler:
  group_by_aspect: true
scheduler:
  milestones:
  - 16
  - 22
  warmup_steps: 1000
  warmup_start: 0.001
trainer:
  epochs: 26
  clip:
    mode: none
