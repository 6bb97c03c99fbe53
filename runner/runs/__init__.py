"""A run's record: its directory, history, checkpoints and loggers."""
