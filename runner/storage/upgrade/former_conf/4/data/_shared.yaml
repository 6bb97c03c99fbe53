root: null
batch_size: 64
eval_batch_size: null
workers: null
image_size: null
augment: basic
val_fraction: 0.1
eval_subset: null
