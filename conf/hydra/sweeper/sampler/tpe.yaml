# Each key is an argument of Optuna's TPESampler. null keeps Optuna's default.
_target_: optuna.samplers.TPESampler
seed: 0
n_startup_trials: 10   # trials that are drawn at random before the scores guide the search
n_ei_candidates: null  # candidates that are drawn for each later trial
multivariate: null     # whether the keys are modelled together

# Optuna has deprecated these, and warns if one is set.
consider_prior: null
prior_weight: null
consider_magic_clip: null
consider_endpoints: null
warn_independent_sampling: null
