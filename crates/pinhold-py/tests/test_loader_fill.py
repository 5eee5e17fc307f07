"""The loader caches quick misses a batch at a time, and that changes nothing but the speed."""

import random

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

import pinhold
from batches import Nested, described, draw_form, draws, fails, seed_all
from pinhold import CachedDataset, DataLoader, _cache, _fill
from support import Batched, Made

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def filled(monkeypatch):
    """The indexes that this process has stored from whole batches. No load counts as slow."""

    def collate_and_store(request, *arguments):
        batch = usual(request, *arguments)
        if batch is not _fill.ABSENT and request.cache.may_store():
            indexes_so_far.extend(request.numbers)
        return batch

    usual, indexes_so_far = _fill._collate_and_store, []
    monkeypatch.setattr(_fill, "_collate_and_store", collate_and_store)
    monkeypatch.setattr(_cache, "SLOW_LOAD", 1000)
    return indexes_so_far


def everything(dataset):
    return [dataset[index] for index in range(len(dataset))]


def tokens(index):
    return {"ids": torch.arange(index, index + 5), "more": [np.full(3, index), str(index), index]}


def test_any_nested_samples_are_stored_as_they_would_be_singly(filled):
    arena, forms_filled = pinhold.Arena(size="48MiB"), 0
    for case in range(50):
        dataset = Nested(draw_form(random.Random(case)), 6)
        singly, together = (CachedDataset(dataset, arena) for _ in "ab")
        filled.clear(), arena.clear()
        assert described(list(DataLoader(together, 2))) == described(
            list(data.DataLoader(singly, 2))
        )
        forms_filled += bool(filled)
        list(DataLoader(together, 2))
        misses = together.stats()["misses"]
        assert described(everything(together)) == described(everything(singly))
        assert together.stats()["misses"] == misses
    assert forms_filled >= 10


@pytest.mark.parametrize("kind", [Made, Batched])
@pytest.mark.parametrize("name", [None, "a"])
def test_hits_and_misses_mix_and_are_counted(arena, filled, kind, name):
    loads = []
    dataset = kind(lambda index: loads.append(index) or tokens(index), 40)
    cached = CachedDataset(dataset, arena, name=name, check=False)
    cached.__getitems__(range(0, 40, 4))
    batches = described(list(DataLoader(cached, 8)))
    assert (sorted(loads), filled) == ([*range(40)], [*range(40)])
    assert (cached.stats()["hits"], cached.stats()["misses"]) == (10, 40)
    assert batches == described(list(data.DataLoader(dataset, 8)))
    assert described(everything(cached)) == described(everything(dataset))


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_fill_a_named_cache(arena, workers):
    dataset = Made(lambda index: (torch.full((9000,), index), index), 40)
    cached = CachedDataset(dataset, arena, name="a")
    expected = described(list(data.DataLoader(dataset, 4)))
    for _ in range(2):
        assert described(list(DataLoader(cached, 4, num_workers=workers))) == expected
    assert (cached.stats()["hits"], cached.stats()["misses"]) == (40, 40)
    assert described(everything(cached)) == described(everything(dataset))


def in_one(buffer, view):
    def load(index):
        buffer[0] = index
        return view(buffer)

    return load


UNFIT = {
    "one array": lambda: in_one(np.zeros(1), lambda it: it[:]),
    "one tensor": lambda: in_one(torch.zeros(1), lambda it: it[:]),
    "one list": lambda: in_one([0], lambda it: it),
    "one dict": lambda: in_one({}, lambda it: it),
    "dtypes": lambda: (
        lambda index: torch.tensor([index], dtype=torch.int32 if index == 6 else None)
    ),
    "arrays and tensors": lambda: lambda index: (np.array if index == 4 else torch.tensor)([index]),
    "strides": lambda: lambda index: torch.arange(4).view(2, 2).transpose(0, int(index == 6)),
    "order of keys": lambda: lambda index: dict([("a", 1), ("b", 2)][:: -1 if index == 6 else 1]),
    "more keys": lambda: lambda index: {"a": 1} | ({"b": 2} if index == 6 else {}),
    "containers": lambda: lambda index: (list if index == 6 else tuple)([index, 1]),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_samples_that_their_batch_does_not_preserve(arena, kind):
    singly, together = (CachedDataset(Made(UNFIT[kind](), 12), arena) for _ in "ab")
    assert described(list(DataLoader(together, 4))) == described(list(data.DataLoader(singly, 4)))
    assert together.stats()["samples"] == 12
    assert described(everything(together)) == described(everything(singly))


def test_a_later_samples_inner_sharing_is_kept(arena):
    def load(index):
        first = torch.tensor([index])
        return first, first if index == 6 else first + 1

    cached = CachedDataset(Made(load, 12), arena)
    list(DataLoader(cached, 4))
    assert cached.stats()["samples"] == 12
    first, second = cached[6]
    assert first is second


def test_a_later_tensors_attributes_and_sign_are_kept(arena):
    def load(index):
        tensor = (
            torch.tensor([index * 1j]).conj().imag if index == 10 else torch.tensor([-1.0 * index])
        )
        if index == 6:
            tensor.unit = "mm"
        return tensor.as_strided((1,), (1,)) if index == 10 else tensor

    for batches in ([[0], [5, 6]], [[0], [9, 10]]):
        cached = CachedDataset(Made(load), arena)
        *_, batch = DataLoader(cached, batch_sampler=batches)
        assert batch.tolist() == [[-index] for index in batches[1]]
        assert (cached[6].unit, cached[10].item()) == ("mm", -10)


def test_windows_that_overlap_are_filled_together(arena, filled):
    text = torch.arange(20)
    cached = CachedDataset(Made(lambda at: (text[at : at + 3], text[at + 1 : at + 4]), 12), arena)
    list(DataLoader(cached, 4))
    assert filled == [*range(4, 12)]
    assert described(everything(cached)) == described(everything(cached.dataset))


def test_a_sample_that_draws_is_not_cached_and_the_others_are(arena):
    def epochs(kind, dataset):
        seed_all(1)
        return described([list(kind(dataset, 8)) for _ in range(3)]), draws()

    dataset = Made(lambda index: tokens(random.randrange(10**6) if index == 20 else index), 40)
    cached = CachedDataset(dataset, arena)
    with pytest.warns(UserWarning, match="index 20. That is harmless"):
        assert epochs(DataLoader, cached) == epochs(data.DataLoader, dataset)
    assert cached.stats()["samples"] == 39


def test_the_spot_checks_go_on(arena, filled):
    counter = iter(range(10**6))
    cached = CachedDataset(Made(lambda index: next(counter) if index >= 16 else index), arena)
    with pytest.warns(UserWarning, match="two different results"):
        list(DataLoader(cached, 16))
    assert (cached.stats()["stopped"], filled) == (True, [*range(16, 48)])


@pytest.mark.parametrize("when_full", ["refuse", "evict"])
def test_a_full_arena_gives_every_batch_and_keeps_its_samples(when_full):
    dataset = Made(lambda index: np.full(20_000, index), 40)
    cached = CachedDataset(dataset, pinhold.Arena(size="2MiB", when_full=when_full))
    for _ in range(2):
        assert described(list(DataLoader(cached, 4))) == described(list(DataLoader(dataset, 4)))
    assert 4 < cached.stats()["samples"] == cached.stats()["hits"] < 40


def test_the_datasets_errors_arrive_and_its_indexes_are_unchanged(arena, filled):
    seen = []
    cached = CachedDataset(Made(lambda index: seen.append(index) or 1 // (9 - int(index))), arena)
    with fails(ZeroDivisionError):
        list(DataLoader(cached, 4, sampler=np.arange(12)))
    assert (set(map(type, seen)), seen.count(9), filled) == ({np.int64}, 1, [4, 5, 6, 7])


@pytest.mark.parametrize("name", [None, "100%/a"])
def test_only_what_indexing_would_give_is_filled_or_gathered(arena, name):
    class Shifted(CachedDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) + 1

    def epochs(cached, **options):
        return [torch.cat(list(DataLoader(cached, 4, **options))).tolist() for _ in range(3)]

    dataset = Made(lambda index: dataset.base + (index is True) * 50 + index, 12)
    dataset.base = 0
    cached = CachedDataset(dataset, arena, name=name)
    assert epochs(cached) == [[*range(12)]] * 3
    assert epochs(cached, sampler=[2, True]) == [[2, 51]] * 3
    for other in (Shifted(dataset, arena, name=name), CachedDataset(dataset, arena, name=name)):
        other.transform = None if type(other) is Shifted else lambda sample: sample + 1
        assert epochs(other) == [[*range(1, 13)]] * 3
    dataset.base = 100
    with pytest.warns(UserWarning, match="different result"):
        assert epochs(cached) == [[*range(100, 112)]] * 3
