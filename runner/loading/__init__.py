"""Turns splits into batches on the training device, through samplers and worker processes."""
