# A few steps with every one logged.
defaults: [default, _self_]
max_steps: 5
log_every_steps: 1
