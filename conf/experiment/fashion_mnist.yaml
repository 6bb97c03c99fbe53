# @package _global_
# A six-convolution net on Fashion-MNIST.
defaults:
  - override /data: fashion_mnist
  - override /model: small_cnn
  - override /optimizer: adamw

lr_scale: 2.0
model:
  depth: 2
scheduler:
  warmup_fraction: 0.15
task:
  label_smoothing: 0.1
trainer:
  epochs: 8
