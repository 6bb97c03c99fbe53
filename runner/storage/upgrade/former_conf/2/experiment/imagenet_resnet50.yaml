# @package _global_
defaults:
- override /data: image_folder
- override /model: resnet50
- override /optimizer: sgd_imagenet
data:
  batch_size: 1024
  image_size: 176
  eval_size: 224
  eval_crop: 0.9655
  min_crop_area: 0.08
  augment: strong
  shrink: null
  cache_mb: 0
scheduler:
  warmup_epochs: 5
task:
  label_smoothing: 0.1
  mixup_alpha: 0.2
  cutmix_alpha: 1.0
param_groups:
  norm_weight_decay: 0.0
trainer:
  epochs: 600
  ema_decay: 0.999966
