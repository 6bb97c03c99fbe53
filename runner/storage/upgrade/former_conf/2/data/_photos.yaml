defaults:
- _prepared
- _self_
image_size: 224
batch_size: 32
channels: 3
flip: true
min_crop_area: 0.35
resize: crop
eval_size: null
eval_crop: 0.875
shrink: 1.5
pixel_max: null
cache_mb: null
skip_unreadable: false
split_by: null
group_copies: true
