# Repeats the images of rare classes, as in the LVIS paper (Gupta et al., 2019).
defaults: [_shared, _self_]
_target_: runner.components.RepeatFactorSampler
threshold: 0.1  # a class found in less than this share of the images is rare; LVIS uses 0.001
