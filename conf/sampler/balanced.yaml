# Every class equally often. An image with several classes counts for its rarest.
defaults: [_shared, _self_]
_target_: runner.components.BalancedSampler
