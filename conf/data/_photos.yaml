# The keys of classification sets that are read from image files.
defaults: [_prepared, _files, _self_]
image_size: 224
batch_size: 32
channels: 3             # 1 reads every image as grey
flip: false             # augmentation mirrors half of the images; set it only if a mirror never changes a label
min_crop_area: auto     # the least of an image that a training crop keeps; null crops nothing; auto is 0.35 with resize=crop, else null
resize: squash          # to make an image square: squash or pad keep all of it, and crop its middle; auto is the pretrained weights'
eval_size: null         # side of the evaluation crop; null is image_size
eval_crop: 0.875        # with resize=crop, the fraction of the shorter side that is kept; auto is the pretrained weights'
shrink: 1.5             # training images are first shrunk to this many times image_size; null never shrinks
pixel_min: null         # the value of 16-bit, 32-bit and float images that is black; null is 0, or is found with pixel_max=auto
pixel_max: auto         # the value that is white, such as 4095; auto finds it in the training images; null is 65535, or 1 for floats
cache_mb: null          # memory for decoded images, for each rank; null is its share of a quarter of what is free
