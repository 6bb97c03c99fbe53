defaults:
- sampler: tpe
- _self_
strategy: search
n_trials: 20
n_jobs: 2
params: null
direction: null
study_name: null
max_failure_rate: null
