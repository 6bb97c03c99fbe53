defaults:
- _prepared
- _self_
batch_size: 4
eval_batch_size: 1
image_size: 800
max_size: null
flip: true
scale_range:
- 0.8
- 1.2
pixel_max: null
cache_mb: null
