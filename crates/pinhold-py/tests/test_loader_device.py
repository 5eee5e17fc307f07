"""The loader's `device=`. Its GPU is the simulated driver, under a stand-in for `torch.cuda`."""

import gc
import random
import sys
import threading
import types
import warnings
from collections.abc import MutableMapping
from pathlib import Path
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from torch.utils import data

import fake_torch_cuda
import pinhold
from batches import Nested, Pictures, described, draw_form, is_whole
from fake_cuda import copies_pinned, count, knob
from support import on_fake_cuda

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

IMAGES = 24 * 3 * 224 * 224


def in_an_object(samples):
    images, labels = data.default_collate(samples)
    return images[1:], images.permute(0, 2, 3, 1), types.SimpleNamespace(batch=(images, labels))


class Wrapper(MutableMapping):
    """A shallow copy of it has the same `dict`."""

    def __init__(self, **items):
        self.inside = items

    def __getitem__(self, key):
        return self.inside[key]

    def __setitem__(self, key, value):
        self.inside[key] = value

    def __delitem__(self, key):
        del self.inside[key]

    def __iter__(self):
        return iter(self.inside)

    def __len__(self):
        return len(self.inside)


class Named(list):
    def __init__(self, name, items):
        super().__init__(items)
        self.name = name


def in_odd_containers(samples):
    images, labels = data.default_collate(samples)
    return Wrapper(images=images, labels=Named("labels", [labels]))


class Unmovable:
    def to(self, device):
        raise KeyboardInterrupt


def with_an_unmovable(samples):
    return data.default_collate(samples), Unmovable()


def batches_are_copied_from_where_the_workers_wrote_them():
    cached = pinhold.CachedDataset(Pictures(), pinhold.Arena(size="16MiB"))
    collate = pinhold.Collate(pinhold.Arena(size="16MiB"))
    for dataset, options in [
        (Pictures(), {"pin_memory": True}),
        (cached, {"persistent_workers": True}),
        (Pictures(), {"collate_fn": collate}),
    ]:
        loader = pinhold.DataLoader(dataset, 4, num_workers=2, device="cuda:1", **options)
        for _ in range(2):
            before, batches = count("PINNED_BYTES_COPIED"), []
            for batch in loader:
                assert is_whole(batch), "its copy has not ended"
                assert not any("pin_memory" in each.name for each in threading.enumerate())
                batches.append(batch)
            assert torch.cat([labels for _, labels in batches]).tolist() == list(range(24))
            assert count("PINNED_BYTES_COPIED") - before == IMAGES
            for tensor in batches[0]:
                assert (tensor.gpu, tensor.used_on) == (1, torch.cuda.current_stream())
        del loader
        gc.collect()
        assert (count("REGISTERED"), count("CONTEXTS_1")) == (0, 0)
    assert count("CALLS_IN_CHILDREN") == 0
    assert fake_torch_cuda.started_gpus == {1}


def all_epochs_use_one_stream():
    loader = pinhold.DataLoader(Pictures(), 4, device="cuda")
    assert iter(loader)._move._stream is iter(loader)._move._stream


def a_block_is_kept_until_its_copy_has_ended_in_any_container():
    options = {"num_workers": 1, "collate_fn": in_odd_containers, "device": "cuda"}
    batches, leased = iter(pinhold.DataLoader(Pictures(), 4, **options)), []
    uploader = batches._move

    def synchronize():
        leased.append(sum(each.leased for each in uploader._channel.lessors()))
        fake_torch_cuda.Stream.synchronize(uploader._stream)

    with mock.patch.object(uploader._stream, "synchronize", synchronize):
        for batch in batches:
            assert is_whole([batch["images"], *batch["labels"]])
            assert batch["labels"].name == "labels"
    assert leased == [IMAGES // 6] * 6


def batches_equal_torchs():
    for seed in range(12):
        dataset = Nested(draw_form(random.Random(seed)), 10)
        ours = pinhold.DataLoader(dataset, 4, num_workers=seed % 2, device="cuda:0")
        assert described(list(ours)) == described(list(data.DataLoader(dataset, 4))), seed


def the_caller_never_gets_memory_that_pinhold_has_pinned():
    """So its own copies are safe, on any stream and with the batch dropped at once."""
    options = {"num_workers": 1, "collate_fn": in_an_object}
    copies, stream = [], torch.cuda.Stream()
    for rest, permuted, other in pinhold.DataLoader(Pictures(64), 4, device="cuda", **options):
        images, labels = other.batch
        assert count("REGISTERED") and not copies_pinned(images.data_ptr(), images.numel())
        assert rest.equal(images[1:]) and permuted.equal(images.permute(0, 2, 3, 1))
        with torch.cuda.stream(stream):
            copies.append((images.to("cuda", non_blocking=True), labels.clone()))
    stream.synchronize()
    assert len(copies) == 16 and all(map(is_whole, copies))


def nor_does_it_from_an_arena_that_it_has_pinned_itself():
    with pinhold.Arena(size="16MiB") as arena:
        arena.pin(0)
        loader = data.DataLoader(Pictures(64), 4, num_workers=1, collate_fn=pinhold.Collate(arena))
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            copies = [[each.to("cuda", non_blocking=True) for each in batch] for batch in loader]
        stream.synchronize()
        assert len(copies) == 16 and all(map(is_whole, copies))


def an_error_leaves_no_copy_under_way():
    loader = pinhold.DataLoader(
        Pictures(), 4, num_workers=1, collate_fn=with_an_unmovable, device="cuda"
    )
    batches = iter(loader)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert len(batches) == 6 and not batches._move._stream.arriving


def the_bundles_checks_pass():
    """So that a slip in that script does not first show on a borrowed GPU."""
    sys.path.append(str(Path(__file__).parents[3] / "xtask/gpu-bundle"))
    import on_gpu

    def wait():
        torch.cuda.current_stream().synchronize()

    def is_pinned(tensor):
        return copies_pinned(tensor.data_ptr(), tensor.numel())

    with (
        mock.patch.multiple(on_gpu, IMAGES=16, BATCH=4, PAIRS=1, keep_busy=wait),
        mock.patch.object(torch.cuda, "synchronize", wait),
        mock.patch.object(torch.Tensor, "is_pinned", is_pinned),
    ):
        dataset = on_gpu.Images()
        on_gpu.check_loaders(dataset)
        on_gpu.check_an_arena(dataset)
        on_gpu.loader_row(dataset)


def a_driver_that_cannot_pin_costs_only_speed():
    knob("ROOM").value = 0
    with pytest.warns(RuntimeWarning, match="from unpinned memory.*OUT_OF_MEMORY") as warned:
        batches = list(pinhold.DataLoader(Pictures(), 4, num_workers=2, device="cuda"))
    assert len(batches) == 6 and all(map(is_whole, batches))
    assert [each.category for each in warned].count(RuntimeWarning) == 1


@on_fake_cuda
def test_on_a_gpu():
    """These share a process, since torch takes long to start."""
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", ".*pin_memory|This DataLoader will create")
    assert all(map(is_whole, pinhold.DataLoader(Pictures(), 4, num_workers=1, pin_memory=True)))
    assert not count("STARTED")
    fake_torch_cuda.install()
    batches_are_copied_from_where_the_workers_wrote_them()
    all_epochs_use_one_stream()
    a_block_is_kept_until_its_copy_has_ended_in_any_container()
    batches_equal_torchs()
    the_caller_never_gets_memory_that_pinhold_has_pinned()
    nor_does_it_from_an_arena_that_it_has_pinned_itself()
    an_error_leaves_no_copy_under_way()
    the_bundles_checks_pass()
    a_driver_that_cannot_pin_costs_only_speed()


def test_other_devices_get_what_to_gives():
    on_cpu = pinhold.DataLoader(Pictures(), 4, num_workers=1, device="cpu")
    assert described(list(on_cpu)) == described(list(data.DataLoader(Pictures(), 4)))
    loader = pinhold.DataLoader(Pictures(), 4, device="meta")
    assert loader.device.type == "meta" and all(each.is_meta for each in next(iter(loader)))


def test_a_device_that_is_wrong_or_missing_is_torchs_error():
    with pytest.raises(RuntimeError, match="gpu"):
        pinhold.DataLoader(Pictures(), device="gpu")
    if not torch.cuda.is_available():
        with pytest.raises(Exception) as theirs:
            torch.zeros(1).to("cuda")
        with pytest.raises(theirs.type) as ours:
            iter(pinhold.DataLoader(Pictures(), num_workers=1, device="cuda"))
        assert str(ours.value) == str(theirs.value)


def test_a_subclass_may_have_a_device_of_its_own():
    class Mine(pinhold.DataLoader):
        def __init__(self, device):
            super().__init__(Pictures(), 4)
            self.device = device

    assert is_whole(next(iter(Mine("meta"))))
