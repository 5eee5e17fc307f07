"""CachedDataset gives what its dataset gives."""

import copy
import gc
import pickle
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pinhold import Arena, CachedDataset
from support import PATIENCE, Batched, Child, Made, Samples, firsts, python

ALL = list(range(20))


@pytest.mark.parametrize("name", [None, "train"])
def test_the_second_epoch_loads_nothing(arena, samples, name):
    cached = CachedDataset(samples, arena, name=name)
    assert firsts(cached) == ALL
    assert sorted(samples.loads()) == sorted([*ALL, 0, 7])
    assert firsts(cached) == [label for _, label in cached] == ALL
    assert samples.loads() == []


@pytest.mark.parametrize("size", ["16MiB", "1MiB"])
def test_samples_are_private_on_a_miss_on_a_hit_and_when_full(size):
    def spoil(sample):
        sample["x"] += 1
        return sample

    source = [{"x": np.zeros(200_000)}]
    cached = CachedDataset(source, Arena(size=size), transform=spoil)
    assert [cached[0]["x"].max() for _ in range(3)] == [1, 1, 1]
    assert source[0]["x"].max() == 0


def test_samples_can_be_shared(arena, samples):
    cached = CachedDataset(samples, arena, copy=None)
    miss, hit, again = (cached[0][0] for _ in range(3))
    assert not miss.flags.writeable and not hit.flags.writeable
    assert np.shares_memory(hit, again)


def test_a_full_arena_goes_on_uncached(tmp_path):
    samples = Samples(tmp_path / "log", size=50_000)
    cached = CachedDataset(samples, Arena(size="2MiB"), check=False)
    assert firsts(cached) == samples.loads() == firsts(cached) == ALL
    assert 5 < len(samples.loads()) < 15


def test_an_arena_that_was_full_from_the_start(samples):
    arena, blocks = Arena(size="1MiB"), []
    for size in (4096, 1):
        with pytest.raises(MemoryError):
            while True:
                blocks.append(arena.alloc(size))
    for name in (None, "train"):
        assert firsts(pickle.loads(pickle.dumps(CachedDataset(samples, arena, name=name)))) == ALL


def test_an_arena_that_is_out_of_views_goes_on_uncached(samples):
    arena, views = Arena(size="1MiB", max_views=64), []
    cached = CachedDataset(samples, arena, name="train")
    firsts(cached)
    arena["k"] = b""
    with pytest.raises(MemoryError, match="max_views"):
        views.extend(arena.view("k") for _ in range(1000))
    assert firsts(cached) == ALL


def test_indexes(arena, samples):
    cached = CachedDataset(samples, arena, check=False)
    indexes = [3, np.int64(3), np.uint8(3), np.array(3), -1, -1, -20]
    assert [cached[index][1] for index in indexes] == [3, 3, 3, 3, 19, 19, 0]
    assert samples.loads() == [3, 19, 0]
    for index in (20, -21):
        with pytest.raises(IndexError):
            cached[index]

    rows = CachedDataset(np.arange(6).reshape(3, 2), arena)
    for index in (1, np.array([1]), [1], True, slice(1, 2), (1, 1)) * 2:
        np.testing.assert_array_equal(rows[index], rows.dataset[index], strict=True)
    by_key = CachedDataset({1: "int", "1": "str", b"1": "bytes", -1: "own"}, arena)
    assert [by_key[key] for key in [*by_key.dataset] * 2] == [*by_key.dataset.values()] * 2


def test_a_dataset_needs_no_length(arena):
    class Endless:
        def __getitem__(self, index):
            return index

    cached = CachedDataset(Endless(), arena)
    assert [cached[7], cached[7], arena.stats()["hits"]] == [7, 7, 1]


def test_datasets_without_names_never_mix(arena, tmp_path):
    train = CachedDataset(Samples(tmp_path / "log"), arena, check=False)
    assert firsts(train) == ALL
    other = CachedDataset(Samples(tmp_path / "log", base=100), arena, check=False)
    twin = copy.deepcopy(train)
    twin.dataset.base = 200
    assert [firsts(each)[5] for each in (other, twin, train)] == [105, 205, 5]


def test_names_keep_datasets_apart(arena):
    names = ["a", "a/1", "a%2F1", "a/", "\udcff"]
    cached = [CachedDataset([name], arena, name=name, check=False) for name in names]
    assert [each[0] for each in cached * 2] == names * 2
    assert CachedDataset(["longer", "now"], arena, name="a", check=False)[0] == "longer"
    cached[0].clear()
    assert len(arena) == len(names) - 1


JOB = """
    import sys, pinhold, support
    samples = support.Samples(sys.argv[1], base=int(sys.argv[2]))
    cached = pinhold.CachedDataset(samples, pinhold.Arena("test"), name=sys.argv[3] or None)
    print(support.firsts(cached)[5])
"""


def test_jobs_share_by_name_alone(arena, samples):
    assert [python(JOB, samples.log, base, "") for base in (0, 100)] == ["5", "105"]
    assert len(arena) == 0
    assert python(JOB, samples.log, 0, "train") == "5"
    samples.loads()
    assert python(JOB, samples.log, 0, "train") == "5"
    assert samples.loads() == [0]


def test_what_a_killed_job_left_is_never_used_and_is_removed(arena, samples, tmp_path):
    script = f"""if True:
        import os, pickle, pinhold, support
        samples = support.Samples({str(samples.log)!r})
        cached = pinhold.CachedDataset(samples, pinhold.Arena("test"), check=False)
        support.firsts(cached)
        os.write(1, pickle.dumps(cached))
        os.kill(os.getpid(), 9)
    """
    job = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        timeout=PATIENCE,
    )
    assert (job.returncode, len(arena)) == (-signal.SIGKILL, 20)
    revived = pickle.loads(job.stdout)
    assert len(arena) == 0
    revived.dataset.base = 100
    assert firsts(revived)[5] == 105


def test_samples_stay_until_the_last_copy_goes(arena, samples):
    cached = [CachedDataset(samples, arena, check=False)]
    firsts(cached[0])
    cached.append(pickle.loads(pickle.dumps(cached[0])))
    with Child(lambda: (cached.clear(), gc.collect())):
        del cached[0]
    CachedDataset(samples, arena)
    samples.loads()
    assert (firsts(cached[0]), samples.loads()) == (ALL, [])
    cached.clear()
    assert len(arena) == 0


def test_yesterdays_data_under_todays_name_is_noticed(arena, samples):
    firsts(CachedDataset(samples, arena, name="train"))
    samples.base = 100
    today = CachedDataset(samples, arena, name="train")
    with pytest.warns(UserWarning, match="new name="):
        assert firsts(today) == [100 + index for index in ALL]
    today.clear()
    assert firsts(today)[5] == 105
    samples.loads()
    assert (firsts(today)[5], samples.loads()) == (105, [])


def test_a_dataset_that_is_changed_under_the_cache_is_noticed(arena, samples):
    cached = CachedDataset(samples, arena)
    firsts(cached)
    samples.base = 100
    with pytest.warns(UserWarning, match="different result"):
        assert firsts(cached) == [100 + index for index in ALL]


def seeded(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    own, python_own, old = np.random.default_rng(0), random.Random(0), np.random.RandomState(0)
    bits = (np.random.MT19937, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
    others = {kind.__name__: np.random.Generator(kind(0)) for kind in bits}
    return {
        **{name: lambda index, it=it: it.random(dtype="f4") for name, it in others.items()},
        "random": lambda index: random.random(),
        "numpy": lambda index: np.random.rand(2),
        "Generator": lambda index: own.random(2),
        "Random": lambda index: python_own.random(),
        "RandomState": lambda index: old.randn(),
        "seldom": lambda index: random.random() < 0.01,
        "only some": lambda index: random.random() if index > 90 else 0,
    }


@pytest.mark.parametrize("kind", seeded())
def test_a_random_dataset_gives_exactly_what_it_would_uncached(arena, kind):
    def run(wrap):
        dataset = wrap(Made(seeded()[kind]))
        samples = [np.asarray(dataset[index % 100]).tolist() for index in range(300)]
        return samples, random.random(), np.random.rand()

    with pytest.warns(UserWarning, match="transform=") as caught:
        assert run(lambda dataset: CachedDataset(dataset, arena, name="a")) == run(lambda d: d)
    assert len(caught) == 1
    assert len(arena) == (91 if kind == "only some" else 0)


def test_randomness_from_elsewhere_stops_every_worker(arena):
    cached = CachedDataset(Made(lambda index: np.random.default_rng().random()), arena)

    def worker():
        with pytest.warns(UserWarning, match="two different results"):
            cached[0]

    with Child(worker):
        pass
    assert cached[1] != cached[1]


def test_the_transform_runs_on_every_sample_with_its_own_draws(arena, samples):
    random.seed(0)
    cached = CachedDataset(samples, arena, transform=lambda sample: sample[1] + random.random())
    twin = random.Random(0)
    assert [*cached, *cached] == [index + twin.random() for index in ALL * 2]


def padded(_):
    records = np.frombuffer(bytearray(random.SystemRandom().randbytes(16)), np.dtype("u1,f8", True))
    records["f0"], records["f1"] = 1, np.nan
    return records


def cyclic(index):
    cycle = [index]
    cycle.append(cycle)
    return cycle


def seeds_itself(index):
    np.random.seed(index)
    return np.random.rand()


@pytest.mark.parametrize(
    "make",
    [
        padded,
        cyclic,
        seeds_itself,
        lambda index: (float("nan"), np.full(2, np.nan, np.longdouble), {"a", index}),
        lambda index: (Path(f"{index}"), re.compile("a"), np.ma.array([1, 2], mask=[0, 1])),
    ],
)
def test_steady_samples_raise_no_alarm(arena, make):
    cached = CachedDataset(Made(make), arena)
    cached.__getitems__(range(100))
    assert len(arena) == 100


def test_a_sample_that_cannot_be_pickled_is_passed_on(arena):
    cached = CachedDataset([print, lambda: 1], arena)
    with pytest.warns(UserWarning, match="cannot be pickled"):
        assert cached[1] is cached.dataset[1]
    assert cached[0] is print and len(arena) == 1


def test_only_misses_go_to_the_datasets_own_getitems(arena):
    class Asked(Made):
        def __getitems__(self, indexes):
            asked.append(indexes)
            return [self[index] for index in indexes]

    asked = []
    cached = CachedDataset(Asked(lambda index: index), arena, transform=str, check=False)
    batches = [cached.__getitems__(batch) for batch in ([1, 2], [3, 2, 4], [4, 1])]
    assert batches == [["1", "2"], ["3", "2", "4"], ["4", "1"]]
    assert asked == [[1, 2], [3, 4]]


def test_a_random_sample_in_a_batch_is_never_cached(arena):
    cached = CachedDataset(Batched(lambda index: random.random() if index == 20 else 0), arena)
    with pytest.warns(UserWarning, match="two different results"):
        assert cached.__getitems__(range(21)) != cached.__getitems__(range(21))


@pytest.mark.parametrize("collate", [tuple, list])
@pytest.mark.parametrize("size", [2, 3])
def test_a_getitems_that_collates_is_passed_on(arena, collate, size):
    class Collating(Made):
        def __getitems__(self, indexes):
            return collate([list(indexes), [-index for index in indexes]])

    cached = CachedDataset(Collating(lambda index: (index, -index)), arena)
    with pytest.warns(UserWarning, match="caching has stopped"):
        for batch in (list(range(size)), list(range(size))[::-1]):
            assert cached.__getitems__(batch) == cached.dataset.__getitems__(batch)


def test_mistakes(arena):
    with pytest.raises(TypeError, match="map-style"):
        CachedDataset(iter([]), arena)
    with pytest.raises(TypeError, match="Arena"):
        CachedDataset([], "test")
    with pytest.raises(TypeError, match="transform="):
        CachedDataset([], arena, transform=1)
    with pytest.raises(ValueError, match="1 to 200"):
        CachedDataset([], arena, name="")
