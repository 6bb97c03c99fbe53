# The keys of detection sets.
defaults: [_prepared, _self_]
batch_size: 4
eval_batch_size: 1      # so that no image's result depends on the padding of its batch
image_size: 800         # the shorter side
max_size: null          # the limit of the longer side; null is 5/3 of image_size
tile: auto              # cuts images into squares of this many of their own pixels, each resized to image_size; none keeps them whole; auto cuts if objects would be too small
flip: false             # augmentation mirrors half of the images; set it only if a mirror never changes a label
scale_range: [0.8, 1.2] # basic augmentation multiplies both sizes by a factor in this range
pixel_min: null         # the value of 16-bit, 32-bit and float images that is black; null is 0, or is found with pixel_max=auto
pixel_max: auto         # the value that is white, such as 4095; auto finds it in the training images; null is 65535, or 1 for floats
cache_mb: null          # memory for decoded images, for each rank; null is its share of a quarter of what is free
