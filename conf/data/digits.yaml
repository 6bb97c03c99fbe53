# 1,797 handwritten digits of 8x8 pixels, shipped inside scikit-learn.
defaults: [_tensors, _self_]
_target_: runner.components.digits
val_fraction: 0.2
flip: false
