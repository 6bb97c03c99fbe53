_target_: runner.components.Classification
label_smoothing: 0.0
mixup_alpha: 0.0       # 0 is off; with cutmix on too, each batch draws one of the two
cutmix_alpha: 0.0      # 0 is off
mixup_off_epoch: null  # no mixup or cutmix from this epoch on, counting from 0
class_weights: null    # for the training loss: balanced, or weights by class name, such as {rare: 5}
cross_fit_thresholds: true  # with several labels, validation's F1 scores each image at thresholds chosen without it
