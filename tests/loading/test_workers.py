"""Loader workers, as a machine with many cores gets them."""

import gc
import multiprocessing
import os
import resource
import signal
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch

from runner.config.compose import Composer, resolve
from runner.config.schema import Config
from runner.loading.batch_packing import pack, unpack
from runner.loading.workers import Workers
from runner.setup.batches import build_workers
from runner.training import hardware
from runner.training.world import World
from support import TINY_DETECTOR, Process, SavedRun, alive, assert_same_run, cli, python, rows_logged, train, wait_for
from support.data import PHOTOS, photo_folder, write_files
from support.machine import large_machine
from support.parts import own

RUN = Path("outputs/run")


def start_by(method):
    multiprocessing.set_start_method(method, force=True)


@pytest.fixture
def many_cores():
    with large_machine(64):
        yield


def test_the_count_follows_the_cores_the_work_and_the_memory(many_cores, monkeypatch):
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    cases = [(gpu, 1, 10**6), (gpu, 4, 10**6), (cpu, 1, 10**6), (gpu, 1, 1000), (gpu, 1, 50)]
    places = [
        (hardware.Placement(device, World(), jobs, hardware.cores_per_process(World(), jobs)), images)
        for device, jobs, images in cases
    ]
    assert [hardware.choose_workers(*case, 0) for case in places] == [63, 15, 16, 5, 0]
    monkeypatch.setattr(hardware, "start_method", lambda: "spawn")
    assert [hardware.choose_workers(*case, 0) for case in places] == [32, 8, 16, 0, 0]


@pytest.mark.parametrize(
    ("overrides", "shared_mb", "count"),
    [
        (["data.batch_size=32"], 32_000, 64),  # by the limit of open files
        (["data.batch_size=1024"], 32_000, 29),  # 32,000 MB over 200 MB and six batches of 147 MB
        (["data.batch_size=1024", "trainer.accumulate=8"], 32_000, 64),
        (["data.batch_size=1024", "data.image_size=448"], 32_000, 8),
        (["data.batch_size=32"], 64, 1),  # Docker's /dev/shm holds eight batches of 4.6 MB
        (["data.batch_size=64"], 64, 0),
        (["experiment=coco_fasterrcnn"], 2000, 8),  # 1,600 MB over four batches of 49 MB
    ],
)
def test_on_224_cores_the_workers_fit_the_batches(many_cores, monkeypatch, overrides, shared_mb, count):
    monkeypatch.setattr(hardware, "free_shared_mb", lambda: shared_mb)
    data = [] if "experiment" in overrides[0] else ["data=image_folder"]
    config = Config.of(resolve(Composer().compose([*data, *overrides, "name=run"])))
    assert build_workers(config, hardware.Placement(torch.device("cuda"), cores=224), 10**8).count == count


def test_the_defaults_of_a_large_machine_give_the_same_run(many_cores):
    photo_folder("set")
    base = (
        *PHOTOS,
        "data.root=set",
        "data._target_=support.parts.noting_workers",
        "trainer.epochs=6",
        "data.batch_size=100",
    )
    assert_same_run(train(base=base), train("data.workers=0", "data.cache_mb=0", base=base, name="plain"))
    assert len({line.split()[0] for line in Path("opened").read_text().splitlines()}) == 3  # 600 images


# Spawn hands the cache over as forkserver does, and each of its workers takes seconds to start.
@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1), ("forkserver", 2)])
def test_workers_and_their_cache_last_the_run_under_each_start_method(method, workers):
    photo_folder("set", [("train", 4), ("val", 2), ("test", 1)])
    base = (
        *PHOTOS,
        "data.root=set",
        "data._target_=support.parts.noting_workers",
        "trainer.ema_decay=0.5",
        "trainer.epochs=4",
    )
    Process(*base, f"data.workers={workers}", "name=run", before=partial(start_by, method)).finish()
    assert_same_run(SavedRun(RUN), train("data.workers=0", base=base, name="plain"))
    pids, files = zip(*(line.split() for line in Path("opened").read_text().splitlines()), strict=True)
    # Eight evaluations, and each image was decoded for the first alone.
    assert len(set(pids)) == workers and sum("/val/" in file for file in files) == 6


def test_a_joblib_sweep_with_workers_equals_its_jobs_alone():
    base = (*PHOTOS, f"data.root={photo_folder('set')}")
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    cli("-m", *base, *launcher, "seed=0,1", "data.workers=2", "name=sweep")
    for seed in (0, 1):
        assert_same_run(SavedRun(Path(f"outputs/sweep/seed={seed}")), train(f"seed={seed}", base=base, name=seed))


def test_a_signal_while_a_spawned_worker_starts_saves_the_run():
    train("trainer.stop_after_steps=1", base=own())
    process = Process(*own(), "data.workers=1", "name=run", before=partial(start_by, "spawn"))
    process.until(lambda: any(b"spawn_main" in command_of(pid) for pid in process.descendants()))
    os.killpg(process.pid, signal.SIGTERM)
    assert "memory" not in process.finish(128 + signal.SIGTERM) and SavedRun(RUN).summary["status"] == "interrupted"
    assert_same_run(train(base=own()), train(base=own(), name="whole"))


def command_of(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def test_a_worker_ends_with_its_killed_run_under_forkserver():
    Path("slow").touch()
    process = Process(*own(), "data.workers=1", "trainer.epochs=99", "name=run", before=partial(start_by, "forkserver"))
    process.until(lambda: rows_logged(RUN))
    helpers = process.descendants()
    os.kill(process.pid, signal.SIGKILL)
    process.wait()
    wait_for(lambda: not any(map(alive, helpers)), timeout=20)
    assert len(helpers) >= 2


def test_a_script_with_no_main_guard_is_told_so():
    arguments = (*own()[2:], "data.workers=1", "name=run")
    start = "import multiprocessing, runner; multiprocessing.set_start_method('spawn', force=True)"
    write_files({"script.py": f"{start}\nrunner.train(*{arguments}, config_dir='own')"})
    result = python("script.py", code=1)
    assert "__main__" in result.err.splitlines()[-1] and "is locked" not in result.err


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))


def test_a_batch_of_many_tensors_takes_few_descriptors():
    wide = ("data.batch_size=48", "data.image_size=32", "trainer.max_steps=1", "trainer.eval_every_epochs=9")
    Process(*TINY_DETECTOR, *wide, "data.workers=1", "name=run", before=few_files).finish()
    assert_same_run(SavedRun(RUN), train(*wide, base=TINY_DETECTOR, name="plain"))


def test_a_packed_batch_keeps_values_layouts_and_containers():
    image = torch.arange(24, dtype=torch.uint8).view(2, 4, 3).permute(2, 0, 1)
    target = {"boxes": torch.zeros(0, 4), "size": (3, 2), "on": torch.tensor(True), "x": torch.rand(3).double()[::2]}
    batch = ([image, image[:, :, 1:]], [target])
    images, (arrived,) = unpack(pack(batch))
    torch.testing.assert_close((images, [arrived]), batch, rtol=0, atol=0)
    assert images[0].stride() == image.stride() and arrived["size"] == (3, 2) and pack(batch) is not batch


def test_a_worker_frees_none_of_the_garbage_that_it_inherits():
    """On a GPU that may hold pinned tensors, which a forked process cannot free."""

    class Pinned:
        def __del__(self):
            freed_by.append(os.getpid())

    def collect(request):
        gc.collect()
        return len(freed_by)

    freed_by, garbage = [], Pinned()
    garbage.cycle = garbage
    gc.disable()
    try:
        del garbage
        with closing(Workers(1)) as workers:
            assert list(workers.made(workers.add(collect), [1])) == [0]
    finally:
        gc.enable()
