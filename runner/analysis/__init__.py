"""Statistics, reports and the W&B workspace. Nothing here imports torch."""
