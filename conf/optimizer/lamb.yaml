# timm's LAMB. A layer's step is in proportion to its weights' norm.
_target_: runner.components.Lamb
lr: 0.02
betas: [0.9, 0.999]
eps: 1.0e-6
weight_decay: 0.01  # a group with none takes plain Adam steps
max_grad_norm: 1.0  # its own clipping of all gradients together; null is off
