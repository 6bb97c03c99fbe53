# The keys of sets that live in memory.
defaults: [_prepared, _self_]
crop_padding: 0  # basic augmentation shifts an image by up to this many pixels
flip: true       # basic augmentation mirrors half of the images
drop_leaks: true  # an image that init_from's run trained on is not scored; the set's own splits stay as published
