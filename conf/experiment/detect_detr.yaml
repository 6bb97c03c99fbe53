# @package _global_
# Fine-tunes DETR's transformer on a small COCO-format set with large objects. Set data.root.
defaults:
  - override /data: coco
  - override /model: detr_resnet50
  - override /optimizer: adamw

lr_scale: 0.025
model:
  pretrained: true
  options: {auxiliary_loss: true}  # a loss at every decoder layer, as DETR was trained
data:
  batch_size: 2
  image_size: 384
param_groups:
  freeze: [backbone]
  lr_factors: {task_head: 40}
scheduler:
  warmup_fraction: 0.05
trainer:
  epochs: auto
  auto_length: {epochs: 6, min_steps: 500, max_steps: 20000}
  eval_every_epochs: auto
  clip: {threshold: 0.1}
