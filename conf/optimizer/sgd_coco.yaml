# For a global batch of 16.
defaults: [sgd, _self_]
lr: 0.02
nesterov: false
weight_decay: 1.0e-4
