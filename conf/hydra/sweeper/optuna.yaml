# The settings of a search, as in sweeps=search. The runner asks Optuna for the trials itself, with no Hydra plugin.
defaults:
  - sampler: tpe
  - _self_

strategy: search  # choosing this sweeper makes any sweep a search

n_trials: 20  # in all, including those that the folder already holds
n_jobs: 2     # trials asked for at once; the launcher decides how many of them run side by side
params: null  # the space, as in {lr_scale: "tag(log, interval(0.1, 10))"}
widen: []     # keys whose interval grows to ten times past an optimizer's own value, unless you type it

# Hydra's Optuna plugin has these keys, so saved commands may name them. They have no effect.
direction: null         # the direction follows monitor.mode
study_name: null
max_failure_rate: null  # a failed trial gets the worst score, and the search goes on
