# @package _global_
defaults:
  - override /task: radius
  - override /model: two_view
  - override /data: discs
  - override /optimizer: sign
  - override /sampler: with_replacement
  - override /logger: csv
