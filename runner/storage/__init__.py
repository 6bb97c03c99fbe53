"""A run's files: its directory, history, checkpoints and provenance."""
