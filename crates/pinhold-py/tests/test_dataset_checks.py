"""The checks notice what makes caching wrong, and nothing else turns the cache off."""

import random
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from pinhold import CachedDataset
from support import Batched, Child, Made, Samples, firsts, python


def everything(dataset):
    return [dataset[index] for index in range(len(dataset))]


@pytest.mark.parametrize("kind", [Made, Batched])
@pytest.mark.parametrize("corrupt", [{0}, {90}, set(range(40, 60))], ids=["first", "one", "many"])
def test_corrupt_files_leave_the_others_cached(arena, kind, corrupt):
    def load(index):
        return (random.randrange(60, 90), random.random()) if index in corrupt else index

    cached = CachedDataset(kind(load), arena, name="files")
    with pytest.warns(UserWarning, match=f"index {min(corrupt)}. That is harmless") as caught:
        for _ in range(3):
            for start in range(0, 100, 10):
                cached.__getitems__(range(start, start + 10))
    assert len(caught) == 1
    stats = cached.stats()
    assert (stats["samples"], stats["stopped"]) == (100 - len(corrupt), False)


WAVE = np.sin(np.arange(1000, dtype="f4"))
ROUNDED = {
    "singles": (WAVE, WAVE + np.float32(3e-7)),
    "doubles": (WAVE.astype("f8") / 3, WAVE.astype("f8") / 3 + 1e-15),
    "an item": (WAVE[1].item(), np.nextafter(WAVE[1], np.float32(2)).item()),
    "complex": (WAVE * 1j, WAVE * 1j + np.float32(3e-7)),
    "not finite": (np.array([np.nan, np.inf, 0.1]), np.array([np.nan, np.inf, 0.1 + 1e-16])),
}
CHANGED = {
    "faint noise": (WAVE, WAVE + np.float32(1e-3)),
    "beside a large item": (np.array([1e12, 0.1, 0.2], "f4"), np.array([1e12, 0.1, 0.3], "f4")),
    "a label": (np.array([1e6], "f4"), np.array([1e6 + 1], "f4")),
    "a time": (1.7e9 + 0.1, 1.7e9 + 0.6),
    "an integer": (np.array([10**15]), np.array([10**15 + 1])),
    "a hole": (np.array([0.1, 0.2]), np.array([0.1, np.nan])),
    "the type": (WAVE, WAVE.astype("f8")),
}


@pytest.mark.parametrize("kind", ROUNDED)
def test_rounding_raises_no_alarm(arena, kind):
    cached = CachedDataset(Made(partial(next, iter(ROUNDED[kind]))), arena)
    cached[0]
    assert len(arena) == 1


@pytest.mark.parametrize("kind", CHANGED)
def test_more_than_rounding_does(arena, kind):
    with pytest.warns(UserWarning, match="two different results"):
        CachedDataset(Made(partial(next, iter(CHANGED[kind]))), arena)[0]


class Padded(Made):
    def __getitems__(self, indexes):
        rows = [self[index] for index in indexes]
        return [row + [0] * (max(map(len, rows)) - len(row)) for row in rows]


@pytest.mark.parametrize("peeks", [False, True])
def test_padding_to_the_batchs_longest_is_named_and_changes_no_batch(arena, peeks):
    dataset = Padded(lambda index: [1] * (9 - index), 9)
    cached = CachedDataset(dataset, arena, name="text")
    if peeks:
        cached[2]
    with pytest.warns(UserWarning, match="padding") as caught:
        for batch in ([0, 1, 2], [2, 3], [1, 8]):
            assert cached.__getitems__(batch) == dataset.__getitems__(batch)
    assert (len(caught), len(arena)) == (1, 0)


def test_a_job_checks_its_misses_once_and_not_in_each_worker(arena, samples):
    cached = CachedDataset(samples, arena)
    for start in range(0, 20, 5):
        with Child(lambda start=start: [cached[index] for index in range(start, start + 5)]):
            pass
    assert sorted(samples.loads()) == sorted([*range(20), 0, 7])


class Slow(Samples):
    def __getitem__(self, index):
        time.sleep(0.06)
        return super().__getitem__(index)[0] + self.options.shift, index


def test_workers_repeat_a_slow_check_only_after_a_change(arena, tmp_path):
    dataset = Slow(tmp_path / "log", count=2)
    dataset.options = SimpleNamespace(shift=0)
    cached = CachedDataset(dataset, arena)
    firsts(cached)
    dataset.loads()
    for _ in range(3):
        with Child(lambda: firsts(cached)):
            pass
    assert dataset.loads() == [0]

    def notices():
        with pytest.warns(UserWarning, match="different result"):
            assert firsts(cached) == [5, 6]

    dataset.options.shift = 5
    with Child(notices):
        pass


@pytest.mark.filterwarnings("ignore:.*different result from the one in the arena")
@pytest.mark.parametrize("order", ["in turn", "interleaved"])
@pytest.mark.parametrize("hidden", [False, True])
def test_two_splits_under_one_name_give_their_own_samples(arena, order, hidden):
    """A fingerprint cannot see into the objects of a `hidden` split."""
    splits = [range(50), range(50, 100)]
    datasets = [Made(each.__getitem__, 50) if hidden else each for each in splits]
    cached = [CachedDataset(each, arena, name="photos") for each in datasets]
    turns = [(which, index) for which in (0, 1) for index in range(50)]
    if order == "interleaved":
        turns = [(index % 2, index) for index in range(50)] + turns
    assert all(cached[which][index] == splits[which][index] for which, index in turns)


def test_samples_that_replace_a_running_jobs_are_noticed(arena):
    first, second = (CachedDataset(range(at, at + 9), arena, name="a") for at in (0, 100))
    everything(first), everything(first)
    second.clear()
    everything(second)
    with pytest.warns(UserWarning, match="new name="):
        assert everything(first) == list(range(9))


class Clipped:
    """Only the samples above `limit` depend on it."""

    def __init__(self, limit=1000, root="/data"):
        self.limit, self.root, self.loads = limit, root, 0

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.loads += 1
        return min(index, self.limit)


def test_other_arguments_are_noticed_though_the_first_samples_agree(arena):
    everything(CachedDataset(Clipped(), arena, name="a"))
    with pytest.warns(UserWarning, match="caching has stopped"):
        assert everything(CachedDataset(Clipped(160), arena, name="a")) == everything(Clipped(160))


def test_other_arguments_are_named_where_no_compared_sample_shows_them(arena):
    everything(CachedDataset(Clipped(), arena, name="a"))
    cached = CachedDataset(Clipped(198), arena, name="a")
    with pytest.warns(UserWarning, match="differs in limit. They are used"):
        cached[0]
    with Child(lambda: cached[1]):  # A second warning would be an error there.
        pass


def test_equal_datasets_share_in_silence(arena):
    first = Clipped()
    everything(CachedDataset(first, arena, name="a"))
    first_again, moved = first.loads, Clipped(root=Path("/scratch/copy"))
    for dataset in (first, moved):
        assert everything(CachedDataset(dataset, arena, name="a")) == list(range(200))
    assert (first.loads - first_again, moved.loads, len(arena)) == (1, 9, 200)


def closure(factor):
    return lambda sample: sample * factor


# Each makes a dataset's attribute from a number.
ARGUMENTS = {
    "nested": lambda it: SimpleNamespace(steps=[SimpleNamespace(size=(3, it))]),
    "one label of many": lambda it: [0] * 50_001 + [it, 0],
    "an array": lambda it: np.arange(100_000) == 777 + it,
    "a dict": lambda it: {"cat": 0, "dog": it},
    "a set": lambda it: {"cat", str(it)},
    "a list of files": lambda it: [("/data/0.jpg", 0), (f"/data/{it}.jpg", 0)],
    "a closure": closure,
    "a partial": lambda it: partial(round, ndigits=it),
}


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_arguments_of_every_kind_count(arena, kind):
    def first_sample(number):
        dataset = Clipped()
        dataset.argument, dataset.itself = ARGUMENTS[kind](number), dataset
        return CachedDataset(dataset, arena, name="a")[0]

    first_sample(1), first_sample(1)
    with pytest.warns(UserWarning, match="differs in argument\\."):
        first_sample(2)


def test_one_program_makes_its_dataset_alike_in_every_run(arena):
    script = """
        import logging, multiprocessing, threading, numpy as np, pinhold, support
        dataset = support.Made(abs)
        dataset.state = [{"a", "b", "c"}, np.random.default_rng(), threading.Event(), object()]
        dataset.more = [multiprocessing.Value("i"), logging.getLogger(), np.array([None, "a"])]
        print(pinhold.CachedDataset(dataset, pinhold.Arena("test"), name="a")[3])
    """
    assert python(script) == python(script) == "3"
