_target_: torch.optim.Adam
lr: 0.002
betas: [0.9, 0.999]
eps: 1.0e-8        # some 3D detection recipes use 1e-2
weight_decay: 0.0  # added to the gradient
amsgrad: false
