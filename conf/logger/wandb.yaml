wandb:
  _target_: runner.components.WandbLogger
  project: null  # null: WANDB_PROJECT, else vision-runner
  entity: null   # null: WANDB_ENTITY, else your default entity
  group: null    # null: the sweep's name, in a sweep
  tags: []
  mode: auto     # auto (WANDB_MODE, else online when logged in), online, offline or disabled
