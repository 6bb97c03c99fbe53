# @package _global_
defaults:
- override /data: coco
- override /model: fasterrcnn_resnet18
- override /optimizer: adamw
lr_scale: 0.25
model:
  pretrained: true
data:
  batch_size: 2
  image_size: 320
scheduler:
  warmup_fraction: 0.1
trainer:
  epochs: 8
  freeze_bn: stats
