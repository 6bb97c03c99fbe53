"""A profiler trace of a few steps."""

import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)


def profiled(batches: Iterator[Any], trace: Path) -> Generator[Any, None, None]:
    """Passes the batches on, and traces up to five steps after two of warm-up."""
    from torch import profiler

    def export(profile: Any) -> None:
        profile.export_chrome_trace(str(trace))
        log.info(f"Wrote a profiler trace to {trace}. Perfetto or chrome://tracing opens it.")

    with profiler.profile(
        schedule=profiler.schedule(wait=0, warmup=2, active=5, repeat=1), on_trace_ready=export
    ) as profile:
        for batch in batches:
            yield batch
            profile.step()
