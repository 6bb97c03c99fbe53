# From data.root, else torchvision's download.
defaults: [_tensors, _self_]
_target_: runner.components.cifar10
batch_size: 128
crop_padding: 4
