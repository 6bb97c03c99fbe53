"""Two savings for every Python process of the tests."""

import gc
import os


def install():
    gc.set_threshold(100_000)  # as the command line does; it takes a second off each import of torch
    os.fsync = _check_descriptor


def _check_descriptor(descriptor):
    """Stands in for fsync. No test cuts the power, and a killed process loses nothing that it has written."""
    os.fstat(descriptor if isinstance(descriptor, int) else descriptor.fileno())
