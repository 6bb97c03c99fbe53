# timm's Muon. Matrices and convolutions take its orthogonal update, and the other parameters AdamW's.
_target_: runner.components.Muon
lr: 0.02
momentum: 0.95
nesterov: true
betas: [0.9, 0.95]  # of the AdamW part
weight_decay: 0.01  # decoupled
