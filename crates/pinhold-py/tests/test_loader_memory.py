"""A batch is the caller's own, and a loader leaves nothing behind however it ends."""

import gc
import io
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import resource
import signal
import time
import tracemalloc
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

import pinhold
from batches import Pictures, fails, is_whole
from support import PATIENCE, Child, churn, mapping_of, python

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

BATCH_BYTES = 4 * 3 * 224 * 224


def loader_of(way, dataset, arena, workers=2, **options):
    if way == "collate":
        options["collate_fn"] = pinhold.Collate(arena)
        return data.DataLoader(dataset, 4, num_workers=workers, **options)
    dataset = pinhold.CachedDataset(dataset, arena) if way == "cached" else dataset
    return pinhold.DataLoader(dataset, 4, num_workers=workers, **options)


def descriptors():
    targets = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            targets[link] = os.readlink(link), link.stat()
    return targets


def anonymous_bytes():
    """The size of the arenas without a name that this process has open."""
    files = [file for target, file in descriptors().values() if target.startswith("/memfd:")]
    return sum({file.st_ino: file.st_size for file in files}.values())


def is_in_an_arena(tensor):
    return "pinhold" in mapping_of(tensor.data_ptr())[1]


@pytest.mark.parametrize("workers", [0, 1, 2])
@pytest.mark.parametrize("way", ["plain", "cached", "collate"])
def test_whole_epochs_can_be_kept_and_written(way, workers):
    with pinhold.Arena(size="8MiB" if way == "collate" else "32MiB") as arena:
        loader = loader_of(way, Pictures(160), arena, workers, persistent_workers=workers > 0)
        written = [*loader, *loader]
        for images, _ in written:
            images += 1
        kept = list(loader)
        del loader
        churn(arena)
    del arena
    assert all(map(is_whole, kept))
    assert all(is_whole((images - 1, labels)) for images, labels in written)
    assert not any(images.is_shared() for images, _ in kept), "some went torch's way"


@pytest.mark.parametrize("way", ["plain", "cached"])
@pytest.mark.parametrize("workers", [1, 2])
def test_the_memory_of_batches_is_used_again(way, workers, arena):
    loader = loader_of(way, Pictures(96), arena, workers, persistent_workers=True)
    before, labels, uncopied = anonymous_bytes(), [], 0
    for _ in range(3):
        for batch in loader:
            labels.append(batch[1])
            uncopied += is_in_an_arena(batch[0])
    assert uncopied >= len(labels) / 2
    assert anonymous_bytes() - before <= workers * (4.5 * BATCH_BYTES + 2**20)


def test_so_is_that_of_large_batches_without_workers():
    cached = pinhold.CachedDataset(Pictures(96), pinhold.Arena(size="24MiB"))
    loader = pinhold.DataLoader(cached, 8)
    kept = [*loader, *loader]
    tracemalloc.start()
    try:
        batches = iter(loader)
        # Each of these must keep its batch's memory from being used again.
        rows = next(batches)[0][1:], next(batches)[0].numpy(), next(batches)[0].untyped_storage()
        assert len({images.data_ptr() for images, _ in batches}) == 2
        # NumPy reports its memory to tracemalloc.
        assert tracemalloc.get_traced_memory()[0] // (2 * BATCH_BYTES) == 5
        assert all(map(is_whole, loader))
        assert tracemalloc.get_traced_memory()[0] // (2 * BATCH_BYTES) == 5
        del batches, loader
        assert (rows[0][0, 0, 0, 0], rows[1][0, 0, 0, 0], rows[2][0]) == (1, 8, 16)
        del rows
        assert tracemalloc.get_traced_memory()[0] < BATCH_BYTES
    finally:
        tracemalloc.stop()
    assert all(is_whole(batch) and batch[0].data_ptr() % 64 == 0 for batch in kept)


def test_batches_that_keep_growing():
    sizes = [int(20_000 * 1.3**power) for power in range(24)]
    samples = [[torch.full((size,), at, dtype=torch.uint8)] * 2 for at, size in enumerate(sizes)]
    for at, batch in enumerate(pinhold.DataLoader(samples, num_workers=2)):
        assert all(each.shape == (1, sizes[at]) and (each.numpy() == at).all() for each in batch)
        assert not batch[0].is_shared()


def test_a_full_arena_sends_batches_torchs_way():
    loader = loader_of("collate", Pictures(shape=(600_000,)), pinhold.Arena(size="1MiB"))
    assert all(is_whole(batch) and batch[0].is_shared() for batch in loader)


def test_so_does_a_worker_that_cannot_make_an_arena():
    def limit_files(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    loader = loader_of("plain", Pictures(), None, worker_init_fn=limit_files)
    assert all(is_whole(batch) and batch[0].is_shared() for batch in loader)


@pytest.mark.parametrize("way", ["plain", "collate"])
def test_a_forked_child_keeps_a_batch_that_its_parent_drops(way, arena):
    batches = iter(loader_of(way, Pictures(96), arena, workers=1))
    kept = [next(batches)]
    assert is_in_an_arena(kept[0][0])

    def check():
        assert is_whole(kept[0])

    with Child(check):
        kept.clear()
        assert all(map(is_whole, batches))
        churn(arena)


def test_large_batches_share_torchs_threads_and_a_forked_child_does_without():
    python("""
        import os, signal, torch, pinhold
        from batches import Pictures, is_whole
        from support import Child

        def check():
            signal.alarm(60)
            assert sum(map(is_whole, loader)) == 3

        torch.set_num_threads(3)
        torch.ones(1 << 20).sum()
        threads = set(os.listdir("/proc/self/task"))
        cached = pinhold.CachedDataset(Pictures(96), pinhold.Arena(size="32MiB"), check=False)
        loader = pinhold.DataLoader(cached, 32, shuffle=True)
        check(), check()
        assert set(os.listdir("/proc/self/task")) == threads
        with Child(check):
            pass
    """)


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_that_are_written_past_the_caches_have_every_byte(workers, monkeypatch):
    # With an odd length, the rows of one batch start at every offset in a cache line.
    rows = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (256, 70_001), np.uint8))
    cached = pinhold.CachedDataset(
        data.TensorDataset(rows), pinhold.Arena(size="32MiB"), check=False
    )
    loader = pinhold.DataLoader(cached, 128, num_workers=workers)
    assert torch.equal(torch.cat([batch for [batch] in loader]), rows)
    # Without this function, the second epoch can only gather.
    monkeypatch.delattr("pinhold._loader._load")
    assert torch.equal(torch.cat([batch for [batch] in loader]), rows)


def test_a_batch_can_be_the_dataset_of_forked_workers():
    batch = next(iter(pinhold.DataLoader(Pictures(), 12, num_workers=1)))
    again = list(pinhold.DataLoader(data.TensorDataset(*batch), 4, num_workers=2))
    assert len(again) == 3 and all(map(is_whole, again))


def add_one(queue):
    queue.get()[0].numpy()[:] += 1


@pytest.mark.parametrize(("workers", "is_large"), [(0, False), (0, True), (1, False)])
def test_a_batch_can_be_saved_sent_on_and_resized(workers, is_large, arena, monkeypatch):
    loader = loader_of("cached", Pictures(), arena, workers)
    if is_large:
        monkeypatch.setattr(pinhold._spares, "LARGE", BATCH_BYTES)
    list(loader)
    saved, sent, resized, *_ = loader

    torch.save(saved, file := io.BytesIO())
    assert BATCH_BYTES < file.tell() < BATCH_BYTES + 4096
    assert is_whole(torch.load(io.BytesIO(file.getvalue())))

    fork = multiprocessing.get_context("fork")
    receiver = fork.Process(target=add_one, args=(queue := fork.SimpleQueue(),))
    receiver.start()
    queue.put(sent)
    receiver.join(PATIENCE)
    assert is_whole((sent[0] - 1, sent[1]))

    # torch's own batches can grow only if no worker made them.
    if not (workers or is_large):
        resized[0].resize_(9, 3, 224, 224)
    assert is_whole((resized[0].resize_(2, 3, 224, 224), resized[1][:2]))


class Ending(Pictures):
    """Sample 40 ends the epoch in one of several ways."""

    def __init__(self, ending):
        super().__init__(96)
        self.ending = ending

    def __getitem__(self, index):
        if index == 40 and self.ending == "exception":
            raise LookupError("no such picture")
        if index == 40 and self.ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def run_until(ending, loader):
    for at, batch in enumerate(loader):
        assert is_whole(batch)
        if at == 5 and ending == "break":
            return
        if at == 5 and ending == "ctrl-c":
            for process in [*(each.pid for each in multiprocessing.active_children()), os.getpid()]:
                os.kill(process, signal.SIGINT)


ERRORS = {
    "exception": (LookupError, r"(?s)in DataLoader worker process \d.*no such picture"),
    "ctrl-c": (KeyboardInterrupt,),
    "kill": (RuntimeError, "DataLoader worker"),
}
ENDINGS = ["break", *ERRORS]


def holdings():
    """This process's descriptors, shared mappings and children."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    shared = {line for line in maps if line.split()[1].endswith("s")}
    targets = {(link, target) for link, (target, _) in descriptors().items()}
    return {*shared, *targets, *multiprocessing.active_children()}


def check_nothing_is_left(ending, way, arena, start, **options):
    if start == "forkserver":
        multiprocessing.set_forkserver_preload(["pinhold._loader", "pytest"])
        multiprocessing.forkserver.ensure_running()
    multiprocessing.resource_tracker.ensure_running()
    before, free = holdings(), arena.stats()["free_bytes"]
    loader = loader_of(way, Ending(ending), arena, multiprocessing_context=start, **options)
    with fails(*ERRORS[ending]) if ending in ERRORS else nullcontext():
        run_until(ending, loader)
    del loader
    # The threads of torch's queues close their pipes a little later.
    deadline = time.monotonic() + 20
    while (left := holdings() - before) and time.monotonic() < deadline:
        time.sleep(0.02)
        gc.collect()
    assert not left
    if way == "cached":
        arena.clear()
    arena._reclaim()
    assert arena.stats()["free_bytes"] == free


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("way", ["plain", "cached", "collate"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_left_of_forked_workers(ending, way, persistent, arena):
    check_nothing_is_left(ending, way, arena, "fork", persistent_workers=persistent)


@pytest.mark.parametrize("way", ["cached", "collate"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_left_of_a_fork_servers_workers(ending, way, arena):
    check_nothing_is_left(ending, way, arena, "forkserver", persistent_workers=way == "cached")


@pytest.mark.parametrize(
    ("ending", "way"), [("break", "collate"), ("ctrl-c", "cached"), ("kill", "plain")]
)
def test_nothing_is_left_of_a_spawned_worker(ending, way, arena):
    check_nothing_is_left(
        ending, way, arena, "spawn", workers=1, persistent_workers=way == "cached"
    )


@pytest.mark.parametrize("way", ["plain", "collate"])
def test_persistent_workers_do_not_pile_up_what_a_break_leaves(way, arena):
    loader = loader_of(way, Pictures(96), arena, persistent_workers=True)
    before = anonymous_bytes()
    for _ in range(30):
        images, labels = next(iter(loader))
        assert is_whole((images, labels)) and not images.is_shared()
    assert anonymous_bytes() - before <= 2 * 1.5 * (3.5 * BATCH_BYTES + 2**20)


def test_a_batch_that_an_interruption_loses_is_freed(monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    loader = loader_of("plain", Pictures(), None, workers=1, persistent_workers=True)
    before = anonymous_bytes()
    for _ in range(10):
        batches = iter(loader)
        monkeypatch.setattr(pinhold._channel.Channel, "storages", interrupt)
        with fails(KeyboardInterrupt):
            next(batches)
        assert np.sum([is_whole(batch) for batch in loader]) == 6
    assert anonymous_bytes() - before <= 4.5 * BATCH_BYTES + 2**20
