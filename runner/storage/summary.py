"""What summary.json holds."""

from typing import Any


def summary_of(progress: dict[str, Any], status: str) -> dict[str, Any]:
    """`progress` is in the form that a checkpoint holds."""
    seconds = progress["seconds"]
    on_gpu = {"peak_gpu_memory_mb": peak} if (peak := progress.get("peak_gpu_memory_mb")) else {}
    return {
        "status": status,
        "step": progress["step"],
        "metrics": progress["latest"],
        "best": progress["best"],
        "perf": {
            "seconds": sum(seconds.values()),
            "phases": seconds,
            "peak_memory_mb": progress["peak_memory_mb"],
            **on_gpu,
        },
    }
