import random
from collections import namedtuple
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from runner.clock import Clock
from runner.data.cache import ImageCache
from runner.loading.batches import Loader, TrainBatches, move
from runner.loading.order import Order
from runner.loading.samplers import EpochSampler
from runner.loading.workers import Workers
from support import assert_same_run, train
from support.data import PHOTOS, photo_folder

pytestmark = pytest.mark.quick


class Draws:
    def __init__(self):
        self.loaded = []

    def __getitem__(self, index):
        self.loaded.append(index)
        # A long sum is split between threads, and then rounds differently.
        return torch.tensor([torch.rand(200_000).sum(), np.random.rand(), random.random()], dtype=torch.float64)


def batches(dataset, workers=0, start=0, accumulate=1):
    order = Order(EpochSampler(4, 2, 0), Clock(4, 2, 4), 4)
    loader = Loader(dataset, default_collate, torch.device("cpu"), pool := Workers(workers))
    with closing(pool):
        steps = TrainBatches(loader, order, 0, accumulate, 0, 1, str).from_step(start)
        return torch.cat([part for step in steps for part in step])


def test_draws_differ_by_sample_and_epoch_but_not_by_workers_or_threads():
    torch.set_num_threads(2)
    try:
        here = batches(Draws())
    finally:
        torch.set_num_threads(1)
    assert len(set(here.flatten().tolist())) == 8 * 3
    assert torch.equal(here, batches(Draws(), workers=2)) and torch.equal(here, batches(Draws(), accumulate=2))


def test_a_late_start_loads_nothing_earlier():
    dataset = Draws()
    assert torch.equal(batches(dataset, start=3), batches(Draws())[6:]) and len(dataset.loaded) == 2


def test_nested_batches_move():
    pair = namedtuple("pair", "left right")
    moved = move({"video": [pair(torch.ones(1), "name")], "audio": (torch.ones(1), 3)}, torch.device("meta"))
    assert moved["video"][0].left.is_meta and moved["video"][0].right == "name" and moved["audio"][0].is_meta


def test_the_cache_keeps_to_its_budget():
    decoded = []

    def decode(index):
        decoded.append(index)
        return torch.full((3, 100, 100 + 50 * (index == 0)), index, dtype=torch.uint8)

    cache = ImageCache(np.full(5, 30_000), budget_mb=0.1)
    for _ in range(2):
        assert [cache.get(index, decode).unique().tolist() for index in range(5)] == [[0], [1], [2], [3], [4]]
    assert decoded[5:] == [0, 3, 4]  # one too large for its slot, and two past the budget


def test_cache_hits_misses_and_workers_give_one_run():
    base = (*PHOTOS, f"data.root={photo_folder('photos')}", "data.augment=strong")
    assert_same_run(train("data.cache_mb=0", base=base, name="a"), train("data.workers=2", base=base, name="b"))
