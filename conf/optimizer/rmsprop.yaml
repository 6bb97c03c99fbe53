_target_: runner.components.RMSprop
lr: 0.002
alpha: 0.99           # decay of the mean squared gradient
eps: 1.0e-8
momentum: 0.0
weight_decay: 1.0e-5  # added to the gradient
centered: false       # divide by the gradient's variance instead
