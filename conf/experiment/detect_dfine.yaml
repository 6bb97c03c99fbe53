# @package _global_
# Fine-tunes D-FINE Small with its authors' settings. Its accuracy is not measured. Set data.root.
defaults:
  - override /data: coco
  - override /model: dfine_small
  - override /optimizer: adamw
  - override /scheduler: constant

lr_scale: 0.125  # an lr of 2.5e-4
optimizer:
  weight_decay: 1.25e-4
model:
  multiscale: 0.25  # 480 to 800 px
data:
  batch_size: 32
  image_size: auto
  max_size: 2048  # so that a wide image keeps its rows until the model makes it square
  augment: strong
param_groups:
  lr_factors: {backbone: 0.5}
  norm_weight_decay: 0
  bias_weight_decay: 0
trainer:
  epochs: auto
  auto_length: {epochs: 64, min_steps: 500, max_steps: 100000}
  eval_every_epochs: auto
  accumulate: 4
  ema_decay: 0.9999
  clip: {threshold: 0.1}
