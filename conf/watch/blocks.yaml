# The grad norm, weight norm and update ratio of each block, and fp16's underflow.
blocks:
  _target_: runner.components.BlockNorms
