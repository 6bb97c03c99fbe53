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

name: null            # the run lives in output_root/name; null makes a unique, timestamped name
output_root: outputs
notes: null           # free text, for `runner ls`, the report and W&B
seed: 0               # decides initial weights, order, augmentation and dropout
lr_scale: 1.0         # multiplies the optimizer's own lr
init_from: null       # a run or checkpoint to take the weights from
keep_classes: true    # a class that the starting weights know by name keeps its trained rows of the head
allow_changes: false  # go on although a setting, your code or a weight file changed, and record the change
allow_doubts: false   # go on, with a warning, where the labels or the settings probably give a wrong result
restart: false        # set the old run aside and start over
redo_stale: false     # do that only for the runs whose data, code or weight files have changed

monitor:
  metric: null    # what "best" means, such as val/loss; null takes the task's main score
  mode: null      # max or min; null takes min for a loss or an error and max otherwise
  patience: null  # stop after this many evaluations with no new best

param_groups:
  norm_weight_decay: null  # for norm layers; null keeps optimizer.weight_decay
  bias_weight_decay: null  # for the other biases; null keeps optimizer.weight_decay
  bias_lr_factor: null     # multiplies those biases' lr
  no_decay: []             # name patterns with no weight decay, such as [pos_embed] or [model_no_decay]
  lr_factors: {}           # name pattern to lr factor, such as {fc: 10} or {task_head: 10}
  freeze: []               # name patterns that are not trained, such as [all_but_head]
  freeze_blocks: null      # this many first blocks of pretrained weights are not trained, or this fraction if below 1
  layer_decay: null        # such as 0.75: each block's lr is this times the next one's

hydra:
  run:
    dir: ${output_root}/${name}
  sweep:
    dir: ${output_root}/${name}
  output_subdir: null
