"""Measures how fast images in shards are indexed and read."""

import io
import os
import tarfile
import tracemalloc
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from PIL import Image

from benchmarks.measuring import Rows, Setup, isolated, ratio, row, seconds
from benchmarks.throughput import photographs, runner_experiment
from runner import components
from runner.machine import reusing_memory

_SAMPLES, _IN_A_SHARD = 1_300_000, 10_000


def _tiny_image() -> bytes:
    Image.new("L", (8, 8)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _write_tar(file: Path, samples: Iterable[tuple[str, bytes, str]]) -> None:
    file.parent.mkdir(exist_ok=True)
    with tarfile.open(file, "w", format=tarfile.USTAR_FORMAT) as tar:
        for key, image, label in samples:
            for name, content in [(f"{key}.jpg", image), (f"{key}.cls", label.encode())]:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def _index(root: Path, traced: bool) -> float:
    os.environ["XDG_CACHE_HOME"] = str(root.parent / "cache")
    if not traced:
        return seconds(partial(components.webdataset, str(root), None))
    components.webdataset(str(root / "train-000.tar"), None)  # This keeps the imports from counting.
    tracemalloc.start()
    source = components.webdataset(str(root), None)
    return tracemalloc.get_traced_memory()[0] / len(source.splits["train"])


def shard_index(setup: Setup) -> Rows:
    """Measures once, with names that are as long as ImageNet's."""
    root, image = setup.scratch / "shards", _tiny_image()
    _write_tar(root / "train-000.tar", ((f"n01440764_{n:05}", image, str(n % 1000)) for n in range(_IN_A_SHARD)))
    for shard in range(1, _SAMPLES // _IN_A_SHARD):
        os.link(root / "train-000.tar", root / f"train-{shard:03}.tar")
    yield row("indexing 1.3 million samples, s", [isolated(partial(_index, root, False))])
    yield row("a second start, s", [isolated(partial(_index, root, False))])
    yield row("bytes held for each sample", [isolated(partial(_index, root, True))])


def _loading_seconds(roots: list[Path]) -> list[float]:
    """Returns the time of each set's epoch. They take turns by batch, so that the machine's drift hits all alike."""
    os.environ["XDG_CACHE_HOME"] = str(roots[0].parent / "cache")
    built = [runner_experiment(root, 0) for root in roots]
    streams, spent = [one.train_batches.from_step(0) for one in built], [0.0] * len(roots)
    with reusing_memory():
        for step in range(int(built[0].state.clock.steps_per_epoch)):
            for turn in range(step, step + len(roots)):
                spent[turn % len(roots)] += seconds(partial(next, streams[turn % len(roots)]))
    return spent


def shards(setup: Setup) -> Rows:
    """Measures the first epoch, since later ones come from the cache of decoded images."""
    import pyarrow as pa
    from pyarrow import parquet

    folder = photographs(setup.scratch / "photos", 960)
    for split in ("train", "val"):
        samples = [(file.stem, file.read_bytes(), file.parent.name) for file in sorted(folder.glob(f"{split}/*/*"))]
        _write_tar(setup.scratch / f"tar/{split}.tar", samples)
        table = pa.table({"image": [{"bytes": one[1]} for one in samples], "label": [one[2] for one in samples]})
        for packing in ("none", "snappy"):
            (place := setup.scratch / f"parquet-{packing}").mkdir(exist_ok=True)
            parquet.write_table(table, place / f"{split}.parquet", row_group_size=100, compression=packing)
    names = ["photos", "tar", "parquet-none", "parquet-snappy"]
    rounds = (isolated(partial(_loading_seconds, [setup.scratch / n for n in names])) for _ in range(setup.repeats))
    from_folder, *others = zip(*rounds, strict=True)
    for name, times in zip(names[1:], others, strict=True):
        yield ratio(f"{name}, times a folder's speed", from_folder, times)
