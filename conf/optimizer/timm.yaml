# Any of timm's optimizers. They differ widely in their best lr, so tune it before you compare.
_target_: runner.components.timm_optimizer
name: adamw  # one of timm.optim.list_optimizers(), perhaps after lookahead_
lr: 0.002
weight_decay: 0.0
momentum: null  # null keeps timm's default
betas: null     # likewise
eps: null       # likewise
options: {}     # its other arguments, such as {caution: true}
