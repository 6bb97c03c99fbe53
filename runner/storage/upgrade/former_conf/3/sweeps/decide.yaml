# @package _global_
strategy: decide
decide:
  margin: null
  seeds:
  - 5
  - 10
  - 20
  equivalence_seeds: null
  baseline: null
hydra:
  mode: MULTIRUN
