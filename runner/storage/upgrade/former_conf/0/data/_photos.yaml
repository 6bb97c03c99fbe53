defaults:
- _shared
- _self_
image_size: 224
batch_size: 32
channels: 3
flip: true
min_crop_area: 0.35
eval_size: null
eval_crop: 0.875
shrink: 1.5
cache_mb: 2048
skip_unreadable: false
