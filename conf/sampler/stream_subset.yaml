# The stream sampler on a fixed subset.
defaults: [_subset, _self_]
_target_: runner.components.StreamSubsetSampler
