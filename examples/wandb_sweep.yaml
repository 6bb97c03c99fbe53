# From the checkout: wandb sweep examples/wandb_sweep.yaml, and then the `wandb agent` command that it prints.
program: run.py
method: bayes
run_cap: 20
metric: {name: val/best, goal: maximize}
parameters:
  optimizer: {values: [sgd, adamw]}
  lr_scale: {distribution: log_uniform_values, min: 0.1, max: 10}
  trainer.epochs: {value: 5}
