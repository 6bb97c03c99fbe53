# @package _global_
# Fine-tunes RF-DETR Small with its authors' settings. Its accuracy is not measured. Set data.root.
defaults:
  - override /data: coco
  - override /model: rfdetr_small
  - override /optimizer: adamw
  - override /scheduler: constant

lr_scale: 0.05  # an lr of 1e-4
optimizer:
  weight_decay: 1.0e-4
model:
  multiscale: 0.3125  # 352 to 672 px
data:
  batch_size: 16
  image_size: auto
  max_size: 2048  # so that a wide image keeps its rows until the model makes it square
  augment: strong
param_groups:
  layer_decay: 0.8
  # backbone.backbone is the ViT. Its lr is 1.5e-4, times the square of the decoder's factor.
  lr_factors: {backbone.backbone: 0.735, decoder: 0.7}
  no_decay: [backbone.backbone.embeddings, backbone.backbone.*norm*, backbone.backbone.*.bias]
trainer:
  epochs: auto
  auto_length: {epochs: 100, min_steps: 500, max_steps: 100000}
  eval_every_epochs: auto
  accumulate: 4
  ema_decay: 0.993
  clip: {threshold: 0.1}
