defaults:
- _prepared
- _self_
batch_size: 4
eval_batch_size: 1
image_size: 800
max_size: null
flip: false
scale_range:
- 0.8
- 1.2
pixel_min: null
pixel_max: auto
cache_mb: null
