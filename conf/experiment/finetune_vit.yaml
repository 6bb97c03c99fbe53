# @package _global_
# Fine-tunes a pretrained vision transformer on a folder of photographs. Set data.root.
defaults:
  - override /data: image_folder
  - override /model: dinov2_small
  - override /optimizer: adamw

lr_scale: 0.025
model:
  pretrained: true
data:
  batch_size: 16
  image_size: auto
  eval_crop: auto
param_groups:
  layer_decay: 0.8
  norm_weight_decay: 0
  bias_weight_decay: 0
  no_decay: [model_no_decay]
  lr_factors: {task_head: 10}
scheduler:
  warmup_fraction: 0.2
task:
  label_smoothing: 0.1
trainer:
  epochs: auto
  auto_length: {epochs: 3, min_steps: 60, max_steps: 6000}
  eval_every_epochs: auto
  clip: {mode: norm}
