tensorboard:
  _target_: runner.components.TensorBoardLogger
