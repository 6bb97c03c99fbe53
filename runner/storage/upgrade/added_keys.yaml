# Each config key that some stored run lacks, with the value that behaves as the runner did without it.
allow_doubts: true
keep_classes: false
notes: null
redo_stale: false
param_groups.freeze_blocks: null
param_groups.layer_decay: null

data.classes: null
data.drop_leaks: false
data.drop_repeats: false
data.fold: null
data.folds: null
data.group_column: null
data.group_copies: false
data.labels: single
data.near_copies: false
data.pixel_max: null
data.pixel_min: null
data.resize: crop
data.split_by: path
data.tile: none
data.transforms: []
data.unlabelled: usual

model.loss: transformers
model.multiscale: 0.0
model.box_voting: null
model.pooling: patches
model.without_processor: imagenet

task.class_weights: null
task.cross_fit_thresholds: false
task.max_detections: null

trainer.auto_length.epochs: 10
trainer.auto_length.max_steps: null
trainer.auto_length.min_steps: null
trainer.cudnn_benchmark: null
trainer.eval_every_steps: null
trainer.feature_cache_mb: 4096
trainer.find_unused_parameters: null
trainer.head_fit_images: null
trainer.keep: all
trainer.plain_steps: true  # A built-in optimizer is the same either way, and gets false.
trainer.probe: false
trainer.tf32: null
trainer.timeout_minutes: 30

logger.wandb.dashboard: true  # It changes no result, so a stored sweep that goes on gets its workspace too.
logger.wandb.images: false  # Runs sent pictures unasked before this key, and must stop.
logger.wandb.job_type: null
logger.wandb.log_model: false
logger.wandb.name: null
