# Draws every trial at random, whatever the scores so far.
_target_: optuna.samplers.RandomSampler
seed: 0
