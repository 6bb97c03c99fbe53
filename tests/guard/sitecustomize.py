"""On PYTHONPATH during the tests, so that every Python process that they start is held to loopback."""

import loopback_only
import quick_starts

loopback_only.install()
quick_starts.install()
