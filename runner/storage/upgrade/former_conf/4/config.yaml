defaults:
- _self_
- task: classification
- model: small_cnn
- data: digits
- scheduler: cosine
- optimizer: sgd
- sampler: epoch
- trainer: default
- watch: blocks
- logger: wandb
- experiment: null
- sweeps: null
- override hydra/job_logging: none
- override hydra/hydra_logging: none
- override hydra/help: runner
name: null
output_root: outputs
notes: null
seed: 0
lr_scale: 1.0
init_from: null
allow_changes: false
allow_doubts: false
restart: false
redo_stale: false
monitor:
  metric: null
  mode: null
  patience: null
param_groups:
  norm_weight_decay: null
  bias_weight_decay: null
  bias_lr_factor: null
  no_decay: []
  lr_factors: {}
  freeze: []
  layer_decay: null
hydra:
  run:
    dir: ${output_root}/${name}
  sweep:
    dir: ${output_root}/${name}
  output_subdir: null
