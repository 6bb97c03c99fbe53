# From data.root, else Debian's dataset-fashion-mnist package, else torchvision's download.
defaults: [_tensors, _self_]
_target_: runner.components.fashion_mnist
batch_size: 128
crop_padding: 1
