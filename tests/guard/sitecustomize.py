"""On PYTHONPATH during the tests, so that every Python process that they start is held to loopback."""

import loopback_only

loopback_only.install()
