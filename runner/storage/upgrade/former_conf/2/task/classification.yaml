_target_: runner.components.Classification
label_smoothing: 0.0
mixup_alpha: 0.0
cutmix_alpha: 0.0
mixup_off_epoch: null
class_weights: null
