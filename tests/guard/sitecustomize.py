"""On PYTHONPATH during the tests, so that every Python process that they start is held to loopback."""

import gc

import loopback_only

loopback_only.install()
gc.set_threshold(100_000)  # as the command line does; it takes a second off each import of torch
