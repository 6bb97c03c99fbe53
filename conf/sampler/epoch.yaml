# Every sample once an epoch; the last batch is filled from the epoch's start.
defaults: [_shared, _self_]
_target_: runner.components.EpochSampler
