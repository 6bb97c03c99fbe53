# For a global batch of 1024.
defaults: [sgd, _self_]
lr: 0.5
nesterov: false
weight_decay: 2.0e-5
