# @package _global_
# A five-convolution net on Fashion-MNIST, with Muon and bf16. It needs the timm extra.
defaults:
  - override /data: fashion_mnist
  - override /model: small_cnn
  - override /optimizer: muon_fashion
  - override /scheduler: linear
  - override /trainer: bf16

lr_scale: 0.5
data:
  batch_size: 256
model:
  depth: [1, 2, 2]  # a convolution at full size has few channels for its cost
task:
  label_smoothing: 0.1
trainer:
  epochs: 12
