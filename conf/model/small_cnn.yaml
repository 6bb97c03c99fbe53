# Stages of 3x3 convolution, BatchNorm and ReLU, halving the image between stages.
_target_: runner.components.small_cnn
widths: [32, 64, 128]  # channels of each stage
depth: 1               # convolutions in each stage; a list gives each stage its own number
dropout: 0.0           # before the classifier
pretrained: false      # or a weights file
