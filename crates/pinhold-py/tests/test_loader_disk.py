"""The loader over a dataset that is larger than its arena's memory."""

import time

import pytest

pytest.importorskip("torch")

import pinhold
from batches import Pictures, is_whole

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

COUNT = 128


@pytest.fixture
def cached(tmp_path):
    with pinhold.Arena(size="6MiB", disk=tmp_path, disk_size="64MiB") as arena:
        yield pinhold.CachedDataset(Pictures(COUNT), arena, check=False)


def same(sample):
    return sample


@pytest.mark.parametrize(("workers", "batch_size"), [(0, 4), (2, 4), (0, 64)])
@pytest.mark.parametrize("transform", [None, same])
def test_each_sample_is_loaded_once_and_then_read_once_an_epoch(
    cached, workers, batch_size, transform
):
    cached.transform = transform
    loader = pinhold.DataLoader(cached, batch_size, shuffle=True, num_workers=workers)
    for _ in range(3):
        assert all(map(is_whole, loader))
    stats = cached.stats()
    assert (stats["samples"], stats["misses"], stats["hits"]) == (COUNT, COUNT, 2 * COUNT)
    # A batch that is larger than memory is tried whole once.
    assert COUNT < cached.arena.disk_stats()["reads"] <= (2 if batch_size == 4 else 3) * COUNT


@pytest.mark.parametrize("collate_fn", [None, list])
def test_without_workers_the_next_batch_is_read_during_the_step(cached, collate_fn):
    assert all(map(is_whole, pinhold.DataLoader(cached, 4)))
    arena, before = cached.arena, cached.arena.counters()["hits"]
    batches = iter(pinhold.DataLoader(cached, 4, shuffle=True, collate_fn=collate_fn))
    next(batches)
    end = time.monotonic() + 60
    while arena.counters()["hits"] < before + 8 and time.monotonic() < end:
        time.sleep(0.001)
    assert arena.counters()["hits"] == before + 8
    assert len(list(batches)) == COUNT // 4 - 1
    assert arena.counters()["hits"] == before + COUNT
