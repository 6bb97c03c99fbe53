# The keys of every set whose images the runner prepares itself.
defaults: [_shared, _self_]
transforms: []  # torchvision v2 transforms for training, after data.augment: [{_target_: torchvision.transforms.v2...}]
folds: null     # cross-validation: the number of folds into which train and val are dealt together
fold: null      # the one that validates, from 0; null is the first, or in a sweep each in turn
