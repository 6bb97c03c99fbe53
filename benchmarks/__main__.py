"""Runs the benchmark and prints its results as Markdown rows."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import budgets, formats, gpu, groups, overheads, readers, scaling, throughput
from benchmarks.measuring import Setup, hardware

CASES = {
    "cnn": throughput.cnn,
    "mlp": throughput.mlp,
    "floors": throughput.floors,
    "loading": throughput.loading,
    "resnet": throughput.resnet,
    "resnet_floor": throughput.resnet_floor,
    "watching": throughput.watching,
    "detector": throughput.detector,
    "precision": throughput.precision,
    "scoring": overheads.scoring,
    "startup": overheads.startup,
    "sweep": overheads.sweep,
    "side_by_side": overheads.side_by_side,
    "shared_steps": budgets.shared_steps,
    "memory": overheads.memory,
    "annotations": scaling.annotations,
    "indexing": scaling.indexing,
    "groups": groups.groups,
    "readers": readers.readers,
    "large_sets": readers.large_sets,
    "shard_index": formats.shard_index,
    "shards": formats.shards,
    "long_run": scaling.long_run,
    "splitting": scaling.splitting,
    "planning": scaling.planning,
    "predict": scaling.predict,
    "compare": scaling.compare,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Needs the benchmarks extra and an idle machine."
    )
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}. Or gpu, by itself")
    parser.add_argument("--photos", type=Path, help="an image folder, for resnet; default: generated photographs")
    parser.add_argument("--coco", type=Path, help="a COCO-format set, for detector; without it that case is left out")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("gpu.json"), help="where gpu writes its results")
    args = parser.parse_args()
    os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    if args.cases == ["gpu"]:
        with tempfile.TemporaryDirectory(prefix="runner-benchmark-") as scratch:
            sys.exit(0 if gpu.prove(Path(scratch), args.out) else 1)
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print(f"{hardware()}\n\n| Case | Measure | Median | Range |\n|---|---|---|---|", flush=True)
    for name in args.cases or CASES:
        with tempfile.TemporaryDirectory(prefix="runner-benchmark-") as scratch:
            setup = Setup(
                Path(scratch), args.repeats, args.photos and args.photos.absolute(), args.coco and args.coco.absolute()
            )
            for measure, middle, spread in CASES[name](setup):
                print(f"| {name} | {measure} | {middle} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
