# @package _global_
# torchvision's recipe for its COCO_V1 Faster R-CNN (published box AP: 37.0).
# Not reproduced here: docs/recipes.md lists the differences. Set data.root.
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
  flip: true
  scale_range: [1.0, 1.0]
  cache_mb: 0
sampler:
  group_by_aspect: true
scheduler:
  milestones: [16, 22]
  warmup_steps: 1000
  warmup_start: 0.001
trainer:
  epochs: 26
  clip:
    mode: none
