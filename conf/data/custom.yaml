# Your own map-style datasets of (image tensor, label), used as they come. Each is a _target_ node.
defaults: [_shared, _self_]
_target_: runner.components.custom_data
augment: none
train: null  # needs a `classes` attribute
val: null
test: null   # optional
