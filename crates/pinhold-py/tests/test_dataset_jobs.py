"""Datasets beside other jobs and other datasets, and what a user can ask of them."""

import json
import multiprocessing
import os
import pickle
import signal
import time

import numpy as np
import pytest

from pinhold import Arena, CachedDataset
from support import PATIENCE, Batched, Child, Made, Samples, command, firsts

FORK = multiprocessing.get_context("fork")
ALL = list(range(20))


@pytest.mark.parametrize("kind", [Made, Batched])
def test_jobs_that_ask_in_one_order_load_each_sample_once(arena, samples, kind):
    def slowly(index):
        time.sleep(0.01)
        return samples[index][1]

    def job():
        cached = CachedDataset(kind(slowly, 20), arena, name="slow", check=False)
        start.wait(PATIENCE)
        for at in range(0, 20, 4):
            assert cached.__getitems__(ALL[at : at + 4]) == ALL[at : at + 4]

    start, jobs = FORK.Barrier(4), [FORK.Process(target=job) for _ in range(4)]
    for each in jobs:
        each.start()
    for each in jobs:
        each.join(PATIENCE)
    assert [each.exitcode for each in jobs] == [0] * 4
    assert sorted(samples.loads()) == ALL


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_job_that_dies_or_stops_in_a_load_is_not_waited_for(fate):
    # Only the wait for the stopped job has to time out.
    arena = Arena(size="1MiB", lock_timeout=0.2 if fate == signal.SIGSTOP else 10 * PATIENCE)
    doomed = CachedDataset(Made(lambda _: os.kill(os.getpid(), fate)), arena, name="a")
    job = FORK.Process(target=doomed.__getitem__, args=(3,))
    job.start()
    try:
        os.waitid(os.P_PID, job.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert CachedDataset(Made(abs), arena, name="a")[3] == 3
    finally:
        job.kill()
        job.join()


def test_a_full_arena_names_the_datasets_that_have_its_room(tmp_path):
    arena, samples = Arena(size="2MiB"), Samples(tmp_path / "log", size=50_000)
    firsts(CachedDataset(samples, arena, name="v1"))
    new = CachedDataset(samples, arena, name="v2")
    with pytest.warns(UserWarning, match=r"\d+ of 'v1'\. arena.drop_dataset") as caught:
        assert firsts(new) == ALL
    assert len(caught) == 1
    samples.count = 19
    with pytest.warns(UserWarning, match="of 'v1'"):
        CachedDataset(samples, arena, name="v1")[0]
    arena.drop_dataset("v1")
    new.warm(indexes=range(5), progress=False)
    assert new.stats()["samples"] == 5


@pytest.mark.parametrize("size", [100, 3000, 100_000])
@pytest.mark.parametrize("name", [None, "a"])
def test_a_dataset_evicts_other_keys_but_never_its_own_samples(size, name):
    arena, count = Arena(size="2MiB", when_full="evict"), 3 * (2 << 20) // (size + 200)
    for key in range(count):
        arena[key] = bytes(size)
    cached = CachedDataset(Made(lambda _: np.zeros(size, "u1"), count), arena, name=name)
    shuffler, kept = np.random.default_rng(0), set()
    for _ in range(3):
        hits = cached.stats()["hits"]
        for index in shuffler.permutation(count).tolist():
            cached[index]
        assert cached.stats()["hits"] - hits == len(kept)
        before, kept = kept, {key for key in arena if isinstance(key, bytes)}
        assert before <= kept
    assert len(kept) > count / 6


def report(cached, outbox):
    outbox.send(firsts(cached))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_job_goes_on_when_its_arenas_file_is_deleted(arena, samples, method, is_replaced):
    cached, (inbox, outbox) = CachedDataset(samples, arena, check=False), FORK.Pipe()
    firsts(cached), samples.loads()
    (arena.folder / "pinhold.test").unlink()
    if is_replaced:
        Arena("test", size="1MiB")
    worker = multiprocessing.get_context(method).Process(target=report, args=(cached, outbox))
    worker.start()
    worker.join(PATIENCE)
    assert (worker.exitcode, inbox.recv(), samples.loads()) == (0, ALL, [])


@pytest.mark.skipif(os.getuid() != 0, reason="only root can change its user")
@pytest.mark.parametrize("name", [None, "a"])
def test_a_job_goes_on_when_a_worker_changes_its_user(arena, name):
    cached = CachedDataset(Made(lambda index: np.full(2000, index), 20), arena, name=name)

    def as_nobody():
        os.setgid(65534)
        os.setuid(65534)
        assert [cached[index][0] for index in ALL * 2] == ALL * 2
        # A child of this one may not open the arena's file, as it must to be a client.
        with Child(without_a_seat):
            pass

    def without_a_seat():
        with pytest.warns(UserWarning, match="goes on without the cache"):
            assert [cached[index][0] for index in ALL] == ALL

    with Child(as_nobody):
        pass
    assert (cached.stats()["hits"], cached.stats()["samples"]) == (20, 20)


@pytest.mark.parametrize("name", [None, "a"])
def test_stats_count_over_all_workers_and_only_for_this_dataset(arena, samples, name):
    cached = CachedDataset(samples, arena, name=name)
    nothing = {"hits": 0, "misses": 0, "hit_rate": 0, "samples": 0, "bytes": 0, "stopped": False}
    assert cached.stats() == nothing
    CachedDataset(range(200), arena, name="a")[0]
    with Child(lambda: firsts(cached)):
        pass
    firsts(cached), firsts(pickle.loads(pickle.dumps(cached)))
    firsts(cached)
    stats = cached.stats()
    assert 20 * 400 < stats["bytes"] < 20 * 700
    counts = {"hits": 60, "misses": 20, "hit_rate": 0.75, "samples": 20, "bytes": stats["bytes"]}
    assert stats == nothing | counts
    cached.clear()
    assert cached.stats() == nothing


@pytest.mark.parametrize("workers", [0, 2])
def test_warm_loads_what_is_missing_and_shows_its_progress(arena, samples, workers, capsys):
    cached = CachedDataset(samples, arena, name="photos", transform=pytest.fail, check=False)
    cached.warm(workers=workers, indexes=[3, 4], progress=False)
    assert (sorted(samples.loads()), capsys.readouterr().err) == ([3, 4], "")
    cached.warm(workers=workers)
    assert sorted(samples.loads()) == [index for index in ALL if index not in (3, 4)]
    bar = capsys.readouterr().err
    assert "Caching photos: 100%" in bar and "18/18" in bar
    cached.transform = None
    assert (firsts(cached), samples.loads(), cached.stats()["hit_rate"]) == (ALL, [], 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_warm_ends_when_the_arena_is_full(tmp_path, workers):
    samples = Samples(tmp_path / "log", count=2000, size=50_000)
    with pytest.warns(UserWarning, match="ended early: the arena is full"):
        CachedDataset(samples, Arena(size="2MiB")).warm(workers=workers, progress=False)
    assert len(samples.loads()) < 1000


def test_warm_passes_errors_on_and_leaves_no_worker(arena):
    cached = CachedDataset(Made(lambda index: 1 / (index - 50)), arena)
    with pytest.raises(ZeroDivisionError):
        cached.warm(workers=2, progress=False)
    assert not multiprocessing.active_children()
    with pytest.raises(ValueError, match="0 or more"):
        cached.warm(workers=-1)


def test_datasets_are_listed_and_dropped(arena):
    for name, count in [("a", 1), ("a/ü", 3), (None, 2)]:
        list(kept := CachedDataset([np.zeros(1000, "u1")] * count, arena, name=name))
    listed = arena.datasets()
    assert {name: each["samples"] for name, each in listed.items()} == {"a": 1, "a/ü": 3}
    assert 3000 < listed["a/ü"]["bytes"] < 3600
    as_listed = [{"name": name, **each} for name, each in listed.items()]
    assert json.loads(command("datasets", "--json"))["datasets"] == as_listed
    assert arena.drop_dataset("a") == 1
    with pytest.raises(KeyError, match="no such dataset"):
        arena.drop_dataset("a")
    command("drop-dataset", "a/ü")
    assert (arena.datasets(), kept.stats()["samples"]) == ({}, 2)
