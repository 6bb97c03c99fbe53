# @package _global_
# torchvision's recipe for its IMAGENET1K_V2 ResNet-50 (published top-1: 80.858%).
# Not reproduced here: docs/recipes.md lists the differences. Set data.root.
defaults:
  - override /data: image_folder
  - override /model: resnet50
  - override /optimizer: sgd_imagenet

data:
  batch_size: 1024
  image_size: 176
  resize: crop
  flip: true
  eval_size: 224
  eval_crop: 0.9655  # resize to 232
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
  ema_decay: 0.999966  # for each step; torchvision rescales its 0.99998 to this for the batch and length
