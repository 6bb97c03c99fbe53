"""A training job's life: its start, the rules of resuming, restoring, the session and the ranks."""
