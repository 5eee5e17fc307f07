"""For one seed, pinhold's loader gives exactly what torch's gives."""

import copy
import inspect
import os
import pickle
import random
import tempfile
import time
import traceback
import types
from functools import partial

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

import pinhold
from batches import Nested, Pictures, described, draw_form, draws, fails, is_whole, seed_all
from support import mapping_of, python
from test_api import signature

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

CASES = range(int(os.environ.get("LOADER_CASES", 100)))


def augment(sample):
    return sample, draws()


def reseed(worker):
    info = data.get_worker_info()
    seed_all(info.seed % 1000 + worker + len(type(info.dataset).__name__))


def collate_in_an_object(samples):
    return types.SimpleNamespace(batch=data.default_collate(samples), drawn=draws())


def collate_nothing(samples):
    return samples


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        info = data.get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return (augment(self.samples[index]) for index in range(first, len(self.samples), step))


def draw_dataset(chance):
    """A function that makes the dataset anew."""
    samples = Nested(draw_form(chance), chance.randint(1, 14))
    kind = chance.choice(["plain", "stream", "transformed", "subset", "partly", *["cached"] * 3])
    has_disk = chance.random() < 0.4
    picked = np.array(chance.choices(range(len(samples)), k=9))

    def make():
        if kind in ("plain", "stream"):
            return samples if kind == "plain" else Stream(samples)
        disk = {"disk": tempfile.mkdtemp(dir=os.environ["PINHOLD_DIR"]), "disk_size": "64MiB"}
        size = "1MiB" if kind == "partly" else "24MiB"
        arena = pinhold.Arena(size=size, **(disk if has_disk else {}))
        transform = augment if kind == "transformed" else None
        cached = pinhold.CachedDataset(samples, arena, transform=transform)
        return data.Subset(cached, picked) if kind == "subset" else cached

    return make


def draw_options(chance, dataset):
    options = {"num_workers": chance.choice([0, 0, 1, 2])}
    if options["num_workers"]:
        options["persistent_workers"] = chance.random() < 0.7
        options["prefetch_factor"] = chance.choice([1, 2, 3])
        options["worker_init_fn"] = chance.choice([None, reseed])
    if chance.random() < 0.3:
        options["generator"] = torch.Generator().manual_seed(5)
    if chance.random() < 0.25:
        options["collate_fn"] = chance.choice([collate_in_an_object, collate_nothing])
    order = "as it is" if isinstance(dataset, Stream) else chance.choice("ssswb-")
    if order == "b":
        sizes = [chance.randint(1, 5) for _ in range(4)]
        return options | {
            "batch_sampler": [chance.choices(range(len(dataset)), k=n) for n in sizes]
        }
    if order == "s":
        options["shuffle"] = True
    if order == "w":
        options["sampler"] = data.WeightedRandomSampler(range(1, len(dataset) + 1), 11)
    if chance.random() < 0.1:
        return options | {"batch_size": None, "collate_fn": None}
    return options | {"batch_size": chance.randint(1, 6), "drop_last": chance.random() < 0.3}


def with_collate(dataset, collate_fn=None, **options):
    if options.get("batch_size", 1) is None:
        collate_fn = data.default_convert
    collate = pinhold.Collate(pinhold.Arena(size="4MiB"), collate_fn)
    return data.DataLoader(dataset, collate_fn=collate, **options)


def history(kind, case):
    """Three epochs, of which the second ends early, and the random streams after each."""
    chance = random.Random(case)
    dataset = draw_dataset(chance)()
    loader = kind(dataset, **draw_options(chance, dataset))
    seed_all(case)
    # A persistent worker's streams depend on how far it has prefetched, which is the same for both.
    epochs = [
        ([batch for _, batch in zip(range(most), loader, strict=False)], draws())
        for most in (99, 1, 99)
    ]
    return described(epochs), loader.generator and loader.generator.get_state().tolist()


@pytest.mark.filterwarnings("ignore:.*further samples are not cached")
@pytest.mark.parametrize("case", CASES)
def test_any_loader_over_nested_samples(case):
    ours = with_collate if case % 5 == 0 else pinhold.DataLoader
    assert history(ours, case) == history(data.DataLoader, case)


@pytest.mark.parametrize("case", CASES)
def test_a_full_cache_of_nested_samples(case, arena):
    """This reaches the native gather with many more forms than the test above."""
    cached = pinhold.CachedDataset(Nested(draw_form(random.Random(-case)), 3), arena)
    expected = described(list(data.DataLoader(cached, 2)))
    assert described(list(pinhold.DataLoader(cached, 2))) == expected


def never(*_):
    raise AssertionError("a sample went through Python")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("indices", [list, np.array, torch.tensor])
@pytest.mark.parametrize("layout", ["dense", "channels last"])
def test_cached_batches_skip_python(arena, monkeypatch, workers, indices, layout):
    leaves = [("tensor", ("uint8", (3, 300, 300), layout)), ("int", None), ("str", None)]
    leaves += [("numpy", None), ("dict", [("array", ("int64", (128,), "dense"))])]
    cached = pinhold.CachedDataset(Nested(("namedtuple", leaves), 20), arena, check=False)
    subset = data.Subset(cached, indices(range(19, 1, -1)))
    expected = described(list(data.DataLoader(subset, 16, num_workers=workers)))
    monkeypatch.setattr(pinhold._values.Reader, "__init__", never)
    monkeypatch.setattr(Nested, "__getitem__", never)
    assert described(list(pinhold.DataLoader(subset, 16, num_workers=workers))) == expected


def test_a_checked_cache_is_gathered_too(arena, monkeypatch):
    cached = pinhold.CachedDataset(Pictures(), arena)
    batches = iter(pinhold.DataLoader(cached, batch_sampler=[list(range(24))] * 3))
    next(batches), next(batches)
    monkeypatch.setattr(pinhold._values.Reader, "__init__", never)
    assert is_whole(next(batches))


ODD_BATCHES = {
    "shapes": [np.zeros(9000), np.zeros(9001)],
    "shapes of one size": [torch.zeros(2, 3), torch.zeros(3, 2)],
    "dtypes": [torch.ones(9000), torch.ones(9000, dtype=torch.int32)],
    "narrowing dtypes": [torch.ones(9000, dtype=torch.int32), torch.ones(9000)],
    "layouts": [torch.arange(4).reshape(2, 2), torch.arange(4).reshape(2, 2).T],
    "order of keys": [{"a": np.zeros(2), "b": np.ones(2)}, {"b": np.ones(2), "a": np.zeros(2)}],
    "keys": [{"a": np.zeros(2)}, {"b": np.zeros(2)}],
    "lengths": [[np.zeros(2)], [np.zeros(2), 1]],
    "a string first": ["text", np.arange(2)],
    "a number first": [1, np.arange(2)],
    "none": [(np.zeros(2), None)] * 2,
    "text arrays": [np.array(["a"])] * 2,
    "big-endian": [np.arange(2, dtype=">i4")] * 2,
    "one array twice": [(np.arange(3),) * 2] * 2,
}


def outcome(loader):
    try:
        return described(list(loader))
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # As in `fails`.
        return type(error), str(error).strip().splitlines()[-1]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ODD_BATCHES)
def test_samples_that_do_not_match(arena, name, workers):
    cached = pinhold.CachedDataset(ODD_BATCHES[name], arena, check=False)
    expected = outcome(data.DataLoader(cached, 2, num_workers=workers))
    assert outcome(pinhold.DataLoader(cached, 2, num_workers=workers)) == expected


def test_a_changed_table_of_collate_functions_is_followed(arena, monkeypatch):
    table = data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(table, np.ndarray, lambda arrays, **_: sum(arrays))
    cached = pinhold.CachedDataset([np.ones(3)] * 2, arena)
    for _ in range(2):
        assert next(iter(pinhold.DataLoader(cached, 2))).tolist() == [2, 2, 2]


def test_views_of_one_storage_stay_so():
    def shifted(samples):
        tokens = data.default_collate(samples)
        return tokens[:, :-1], tokens[:, 1:], tokens[0].detach().requires_grad_()

    loader = partial(pinhold.DataLoader, [torch.rand(70_000)] * 2, 2, collate_fn=shifted)
    [batch] = loader(num_workers=1)
    assert described([batch]) == described(list(loader()))
    batch[0][0, 1] = 7
    assert batch[1][0, 0] == 7


def test_a_slice_of_the_dataset_travels_without_the_rest():
    table = torch.rand(8, 300, 300)
    slices = [table[1], table[2].T, table[3, :, ::2], table[:, 0, 0]]
    batches = list(pinhold.DataLoader(slices, None, num_workers=1))
    assert described(batches) == described(slices)
    assert all(each.untyped_storage().nbytes() <= 300 * 300 * 4 for each in batches[:3])


def test_a_shared_tensor_stays_shared():
    shared = torch.zeros(3).share_memory_()
    [batch] = pinhold.DataLoader([shared], None, num_workers=1)
    shared += 1
    assert batch.tolist() == [1, 1, 1]


class Slow(Pictures):
    def __getitem__(self, index):
        time.sleep(0.5 if index == 0 else 0)
        return super().__getitem__(index)


def test_timeout():
    with fails(RuntimeError, "timed out"):
        list(pinhold.DataLoader(Slow(), 4, num_workers=1, timeout=0.05))


def test_out_of_order_where_torch_has_it():
    if "in_order" not in inspect.signature(data.DataLoader).parameters:
        with pytest.raises(TypeError, match="in_order"):
            pinhold.DataLoader(Slow(), in_order=False)
        return
    batches = list(pinhold.DataLoader(Slow(), 4, num_workers=2, in_order=False))
    assert all(map(is_whole, batches))
    assert sorted(int(labels[0]) for _, labels in batches) == list(range(0, 24, 4))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_pin_memory():
    loaders = (pinhold.DataLoader, data.DataLoader)
    ours, theirs = (list(each(Pictures(), 4, num_workers=1, pin_memory=True)) for each in loaders)
    assert described(ours) == described(theirs)
    assert ours[0][0].is_pinned() == theirs[0][0].is_pinned()


def test_it_looks_like_torchs_loader(arena):
    cached = pinhold.CachedDataset(Pictures(), arena)
    loader = pinhold.DataLoader[int](cached, 4, num_workers=1)
    list(loader)
    assert isinstance(loader, data.DataLoader)
    *usual, device = inspect.signature(pinhold.DataLoader).parameters.values()
    assert usual == list(inspect.signature(data.DataLoader).parameters.values())
    assert (str(device), device.kind) == ("device=None", device.KEYWORD_ONLY)
    assert (loader.dataset, loader.collate_fn) == (cached, data.default_collate)
    assert (loader.worker_init_fn, len(loader)) == (None, 6)
    plain = pinhold.DataLoader(Pictures(), 4, num_workers=1)
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(plain))):
        assert described(list(twin)) == described(list(loader))


def test_the_signatures_of_the_other_names_that_need_torch():
    assert signature(pinhold.Collate) == "(arena, collate_fn=None)"
    assert signature(pinhold.NodeSampler.__init__) == (
        "(self, dataset, num_replicas=None, rank=None, shuffle=True, seed=0, drop_last=False, *, "
        "nodes=None)"
    )


def test_collate_sends_through_its_arena(arena, folder):
    collate = pinhold.Collate(arena)
    assert is_whole(collate([Pictures()[3]]))
    for kind, each in [(data.DataLoader, copy.deepcopy(collate)), (pinhold.DataLoader, collate)]:
        for batch in kind(Pictures(), 4, num_workers=2, collate_fn=each):
            assert is_whole(batch)
        assert mapping_of(batch[0].data_ptr())[1].startswith(folder)


def test_collate_mistakes(arena):
    with pytest.raises(TypeError, match=r"give a pinhold\.Arena"):
        pinhold.Collate("train")
    with pytest.raises(TypeError, match="cannot call collate_fn="):
        pinhold.Collate(arena, 1)
    collate = pinhold.Collate(arena)
    loader = partial(data.DataLoader, Pictures(), 4, num_workers=1)
    with fails(TypeError, "Put your function inside it"):
        list(loader(collate_fn=lambda samples: [*collate(samples)]))
    assert all(map(is_whole, loader(collate_fn=lambda samples: pinhold.Collate(arena)(samples))))


def test_torch_is_imported_only_for_the_loader():
    script = """
        import sys
        from pinhold import *
        print("torch" in sys.modules)
        from pinhold import DataLoader
        print("torch" in sys.modules)
    """
    assert python(script).split() == ["False", "True"]
