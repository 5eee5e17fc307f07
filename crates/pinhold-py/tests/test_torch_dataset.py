"""CachedDataset and NodeSampler among torch's own classes, and those of libraries around torch."""

import collections
import json
import random
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pinhold
from pinhold import CachedDataset
from support import PATIENCE, Batched, Made, python

torch = pytest.importorskip("torch")
data = torch.utils.data


class Shifted(CachedDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) + 100


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.inner[index + 4]

    def __getattr__(self, name):
        return getattr(self.inner, name)


class OwnBatches(Shifted):
    def __getitems__(self, indexes):
        return [sample + 100 for sample in super().__getitems__(indexes)]


WRAPPERS = {
    "a subclass": lambda arena: Shifted(Made(int, 8), arena),
    "a subclass over batches": lambda arena: Shifted(Batched(int, 8), arena),
    "a subset of it": lambda arena: data.Subset(Shifted(Batched(int, 8), arena), [5, 1, 2, 0]),
    "one with its own batches": lambda arena: OwnBatches(Batched(int, 8), arena),
    "a forwarding wrapper": lambda arena: Forwarding(CachedDataset(Made(int, 8), arena)),
    "a sum": lambda arena: CachedDataset(Made(int, 2), arena) + Shifted(Made(int, 2), arena),
}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_loader_gives_what_indexing_gives(arena, kind):
    dataset = WRAPPERS[kind](arena)
    for _ in range(2):
        batch = next(iter(data.DataLoader(dataset, batch_size=4)))
        assert batch.tolist() == [dataset[index] for index in range(4)]


def test_the_native_loader_reads_no_sample_that_another_dataset_stored(arena):
    ours, other = (CachedDataset(range(at, at + 8), arena, name="a") for at in (0, 100))
    loader = pinhold.DataLoader(ours, batch_size=4)
    list(loader), list(loader)
    assert ours.stats()["hits"] == 8
    other.clear()
    other.warm(progress=False)
    with pytest.warns(UserWarning, match="new name="):
        assert torch.cat(list(loader)).tolist() == list(range(8))


def test_getitems_can_be_called_where_a_loader_ignores_it(arena):
    plain, batched = CachedDataset(Made(int), arena), CachedDataset(Batched(int), arena)
    assert not plain.__getitems__ and batched.__getitems__
    assert plain.__getitems__([1, 2]) == CachedDataset.__getitems__(plain, [1, 2]) == [1, 2]


def test_it_is_a_torch_dataset_though_torch_is_imported_later():
    script = """
        import pinhold, torch
        class Sub(pinhold.CachedDataset): pass
        cached = Sub([], pinhold.Arena(size="1MiB"))
        print(isinstance(cached, torch.utils.data.Dataset))
    """
    assert python(script) == "True"


def random_sample(chooser, depth=0):
    shape = [chooser.randrange(4) for _ in range(chooser.randrange(3))]
    dtype = chooser.choice(["?", "u1", "i8", "q", "f2", "f4", ">f4", "c8"])
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    tensor = torch.tensor(array.real.astype("f4")).to(chooser.choice([torch.bfloat16, torch.int64]))
    atoms = [None, True, 1, 1.0, -0.0, 2**70, "text", "\udcff", b"a", np.int64(1), np.float32(1)]
    leaves = [array, array.T, tensor, tensor.flip(()).t(), chooser.choice(atoms), [*range(40)]]
    if depth == 3 or chooser.random() < 0.3:
        return chooser.choice(leaves)
    members = [random_sample(chooser, depth + 1) for _ in range(chooser.randrange(4))]
    members += members[:1] * (chooser.random() < 0.1)
    return chooser.choice([list, tuple, lambda it: dict(zip(["a", 1, "c", 2], it, strict=False))])(
        members
    )


def described(value, seen):
    """All that can be told of a sample, with which of its mutable members are one object."""
    is_mutable = isinstance(value, list | dict | np.ndarray | torch.Tensor)
    number = seen.setdefault(id(value), len(seen)) if is_mutable else None
    if isinstance(value, list | tuple | dict):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), number, [(key, described(each, seen)) for key, each in members]
    if isinstance(value, np.ndarray):
        return number, value.dtype, value.dtype.type, value.shape, value.tolist()
    if isinstance(value, torch.Tensor):
        return number, value.dtype, value.shape, value.stride(), value.tolist()
    return type(value), repr(value)


def test_a_miss_and_a_hit_give_private_copies_of_any_nested_sample(arena):
    chooser = random.Random(0)
    source = [random_sample(chooser) for _ in range(500)]
    cached = CachedDataset(source, arena)
    for index, sample in enumerate(source):
        theirs, ours, miss = {}, {}, cached[index]
        assert described(sample, theirs) == described(miss, ours) == described(cached[index], {})
        assert not theirs.keys() & ours.keys()
    assert cached.stats()["hits"] == 500


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_may_round_differently_but_not_change(arena, dtype):
    tensor = torch.linspace(0.1, 1, 100).to(dtype)
    loads = iter([tensor, tensor * (1 + torch.finfo(dtype).eps), tensor, tensor * 1.1])
    rounding, changing = (CachedDataset(Made(lambda _: next(loads)), arena) for _ in "ab")
    rounding[0]
    with pytest.warns(UserWarning, match="two different results"):
        changing[0]


def test_tied_weights_stay_tied_and_are_stored_once(arena):
    weight = torch.rand(1000, 1000)
    arena["k"] = {"in": weight.detach(), "out": weight.t(), "other": weight[:2]}
    back = arena["k"]
    back["in"] += 1
    assert torch.equal(back["out"], weight.t() + 1) and torch.equal(back["other"], weight[:2])
    assert arena.stats()["keyed_bytes"] < 5_000_000


def test_torch_takes_a_block_by_dlpack(arena):
    block = arena.alloc(8)
    torch.from_dlpack(block).fill_(7)
    assert bytes(arena.claim(block.export())) == b"\7" * 8


def test_an_arrow_table_is_shared_or_copied_as_arrays_are(arena):
    arrow = pytest.importorskip("pyarrow")
    numbers = np.arange(1000)
    arena["k"] = table = arrow.table({"a": numbers, "b": [None, "x"] * 500, "c": [""] * 1000})
    reads = [arena.get("k", copy=copy) for copy in (False, None, True)]
    first, second, private = (each["a"].chunk(0).buffers()[1].address for each in reads)
    assert first == second != private
    assert all(each.equals(table) for each in reads)


def test_a_hugging_face_dataset_is_cached_unless_it_pads_by_batch(arena):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"length": [3, 1, 2, 2, 1, 1]})

    def epochs(dataset):
        loader = data.DataLoader(dataset, batch_size=2)
        return [torch.stack(batch["ids"]).tolist() for _ in range(2) for batch in loader]

    def padded_to(width):
        def pad(batch):
            lengths = batch["length"]
            return {"ids": [[1] * each + [0] * (width(lengths) - each) for each in lengths]}

        return rows.with_transform(pad)

    fixed = CachedDataset(padded_to(lambda _: 3), arena)
    assert (epochs(fixed), fixed.stats()["hits"]) == (epochs(fixed.dataset), 6)
    with pytest.warns(UserWarning, match="padding"):
        assert epochs(CachedDataset(padded_to(max), arena)) == epochs(padded_to(max))


def epoch_of(samplers, epoch):
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return [list(sampler) for sampler in samplers]


def assert_covers_alike(ours, theirs):
    """Each rank gets as many samples, and as many are left out and repeated."""
    assert list(map(len, ours)) == list(map(len, theirs))
    assert len(set().union(*ours)) == len(set().union(*theirs))


@pytest.mark.parametrize("nodes", ["a", "aabb", "abab", "aaabc"])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_the_sampler_covers_the_data_as_torchs_does(nodes, drop_last, shuffle):
    for count in (0, 1, 3, 20, 101):
        arguments = [
            (range(count), len(nodes), rank, shuffle, 5, drop_last) for rank in range(len(nodes))
        ]
        ours = [pinhold.NodeSampler(*each, nodes=nodes) for each in arguments]
        theirs = [data.DistributedSampler(*each) for each in arguments]
        epochs, homes = [epoch_of(ours, epoch) for epoch in range(4)], collections.defaultdict(set)
        for epoch, ranks in enumerate(epochs):
            assert_covers_alike(ranks, epoch_of(theirs, epoch))
            assert list(map(len, ranks)) == list(map(len, ours))
            for node, indexes in zip(nodes, ranks, strict=True):
                for index in indexes:
                    homes[index].add(node)
        assert epochs[2] == epoch_of(ours, 2)
        if count >= 20:
            assert all(len(each) == 1 for each in homes.values())
            assert (set(epochs[0][0]) != set(epochs[1][0])) == shuffle or len(nodes) == 1
        if count == 20 and not shuffle:
            assert epochs[0] == epoch_of(theirs, 0)


def test_the_samplers_mistakes():
    with pytest.raises(RuntimeError, match="init_process_group"):
        pinhold.NodeSampler(range(9))
    with pytest.raises(ValueError, match="one label for each"):
        pinhold.NodeSampler(range(9), 4, 0, nodes="ab")


def test_two_nodes_of_two_ranks_each_cache_half(folder, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    job = [Path(__file__).with_name("node_job.py"), tmp_path]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *job]) for node in (0, 1)]
    try:
        assert [node.wait(2 * PATIENCE) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(4)]
    for epoch in range(3):
        ours, theirs = ([rank[side][epoch] for rank in ranks] for side in ("ours", "theirs"))
        assert_covers_alike(ours, theirs)
        assert set().union(*ours) == set(range(102))
    assert set(ranks[0]["ours"][0]) != set(ranks[0]["ours"][1])
    assert [rank["later_misses"] for rank in ranks] == [0] * 4
    assert sorted(len(pinhold.Arena(f"node{node}")) for node in (0, 1)) == [50, 52]
