wandb:
  _target_: runner.components.WandbLogger
  project: null     # null: WANDB_PROJECT, else vision-runner
  entity: null      # null: WANDB_ENTITY, else your default entity
  name: null        # null: WANDB_NAME, else the run's name; a sweep adds each job's own to it
  group: null       # null: WANDB_RUN_GROUP, else the sweep's name
  job_type: null    # null: WANDB_JOB_TYPE, else a sweep job's role
  tags: []          # empty: WANDB_TAGS
  images: false     # send pictures of validation images, and their file names
  log_model: false  # upload a finished run's best checkpoint as an artifact
  dashboard: true   # a sweep that is online saves a workspace, and keeps it up to date
  mode: auto        # auto (WANDB_MODE, else online when logged in), online, offline or disabled
