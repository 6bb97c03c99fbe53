# @package _global_
# Fine-tunes a light Faster R-CNN on a set with boxes. Set data.root.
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
param_groups:
  freeze_blocks: 3  # the stem and ResNet-18's first stage, which would take a quarter of each step
scheduler:
  warmup_fraction: 0.1
trainer:
  epochs: auto
  auto_length: {epochs: 10, min_steps: 500, max_steps: 20000}
  eval_every_epochs: auto
  freeze_bn: stats
