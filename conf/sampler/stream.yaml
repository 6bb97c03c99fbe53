# One shuffled pass after another with no padding; batches straddle passes.
defaults: [_shared, _self_]
_target_: runner.components.StreamSampler
