# The same as blocks, for each layer.
layers:
  _target_: runner.components.LayerNorms
