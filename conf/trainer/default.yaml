epochs: 10                # or auto, for the length that auto_length gives the data
auto_length:
  epochs: 10              # the length for a set of ordinary size
  min_steps: null         # a small set takes more epochs, to reach this many steps
  max_steps: null         # a large set takes fewer
max_steps: null           # optimizer steps; wins over epochs when set
steps_per_epoch: null     # caps an epoch at this many steps
accumulate: 1             # micro-batches in a step, or auto for the fewest that fit; data.batch_size stays the step's
stop_after_steps: null    # pause after this many steps of this invocation
stop_after_minutes: null  # pause after this many minutes of this invocation

amp: fp32                  # fp32, bf16 or fp16
eval_amp: fp32             # the precision of evaluation
initial_loss_scale: 65536  # fp16 only

plain_steps: false  # true gives the optimizer no closure, and overwrites any lr that it sets itself
clip:
  mode: auto      # none, norm (all gradients together), norm_per_param, value; auto: norm for detection, else none
  threshold: 1.0
  p: 2.0          # which norm; inf for the largest entry
ema_decay: null   # such as 0.999: also evaluate a moving average of the weights
freeze_bn: auto   # auto (frozen layers keep their running statistics), none, stats (all layers keep them) or all (and their weights)
sync_bn: false    # share BatchNorm statistics between CUDA ranks

head_fit_images: null   # such as 500: a pretrained classifier's head starts from a least-squares fit to that many images
probe: false            # train only a linear head, on the frozen model's features
feature_cache_mb: 4096  # disk space for those features, shared by all runs; 0 keeps none

processes: 1                  # local ranks to start
timeout_minutes: 30           # the longest that a rank waits for the others, such as while rank 0 scores
find_unused_parameters: null  # DDP's search at each step; null: only where the model or exact resume needs it

device: auto          # auto, cpu, cuda, cuda:N or mps
threads: null         # for each rank; null takes its share of the available cores
channels_last: null   # the faster layout; null: on for the shipped models, and for your own if a trial step works
compile: false        # torch.compile
deterministic: false  # deterministic kernels only; exact resume on a GPU needs it
tf32: null            # CUDA: fp32 products with 10 bits of mantissa; null: in convolutions only, as torch has it
cudnn_benchmark: null  # CUDA: time the kernels; null: on for classification, unless deterministic
profile: false        # write a torch profiler trace of a few steps

log_every_steps: 20           # the end of an epoch is always logged
eval_every_epochs: 1          # the last step is always evaluated; auto is 1, and follows the bounds of auto_length
eval_every_steps: null        # wins over eval_every_epochs when set
checkpoint_every_steps: null  # every evaluation saves a checkpoint too
checkpoint_every_minutes: 3
keep: last                    # once finished: last (with the best), best, none, or all (with the fallback copies)
