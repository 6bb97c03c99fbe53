# @package _global_
# Adds seeds in rounds until one arm wins or the rest are equivalent. Give the arms, as in trainer.amp=fp32,bf16.
strategy: decide

decide:
  margin: null               # a smaller difference counts as equal; null is 0.01 for a score from 0 to 1, none for a loss
  seeds: [5, 7, 10, 14, 20]  # the arms are compared at these counts only, and the beaten ones get no more
  equivalence_seeds: null    # the fewest with which arms are called equivalent; null is 20
  baseline: null             # the arm that differences are taken from, such as fp32; null is the leader
  across: []                 # axes that are conditions, such as [model]; data sets and budgets need no mention

hydra:
  mode: MULTIRUN
