# @package _global_
# Fine-tunes the last third of a pretrained ConvNeXt on a folder of images. Set data.root.
defaults:
  - override /data: image_folder
  - override /model: convnext_tiny
  - override /optimizer: adamw

lr_scale: 0.15
model:
  pretrained: true
data:
  batch_size: 16
  image_size: 160
param_groups:
  freeze_blocks: 0.65
scheduler:
  warmup_fraction: 0.15
task:
  label_smoothing: 0.1
trainer:
  epochs: auto
  auto_length: {epochs: 2, min_steps: 50, max_steps: 10000}
  eval_every_epochs: auto
  head_fit_images: 500
  clip: {mode: norm}  # Without it, SGD can ruin a transformer in a few steps.
