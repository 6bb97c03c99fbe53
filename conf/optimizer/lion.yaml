# timm's Lion. Every step has the size of the lr, so it takes a lower lr and more decay than AdamW.
_target_: runner.components.Lion
lr: 0.0005
betas: [0.9, 0.99]
weight_decay: 0.2  # decoupled
