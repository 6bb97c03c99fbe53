"""Splits become batches: samplers, workers and the way to the device."""
