defaults: [custom, _self_]
batch_size: 32
train: {_target_: parts.Discs, size: 512, seed: 1}
val: {_target_: parts.Discs, size: 128, seed: 2}
