# @package _global_
strategy: decide
decide:
  margin: null
  seeds:
  - 5
  - 10
  - 20
  baseline: null
hydra:
  mode: MULTIRUN
