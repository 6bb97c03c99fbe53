defaults: [_shared, _self_]
name: constant
warmup_fraction: 0.0
