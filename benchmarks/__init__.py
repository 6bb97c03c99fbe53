"""The runner against its peers and against a bare loop. `python -m benchmarks --help` says how."""
