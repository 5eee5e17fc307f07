"""`Arena.pin`, on the simulated driver. Each test is a new process, which loads that."""

import os

import numpy as np
import pytest

import pinhold
from fake_cuda import copies_pinned, count, knob
from support import Child, on_fake_cuda, python


def is_pinned(buffer):
    array = np.frombuffer(buffer, np.uint8)
    return copies_pinned(array.ctypes.data, array.nbytes)


@on_fake_cuda
def test_nothing_but_pin_starts_cuda_and_only_on_its_gpu():
    with pinhold.Arena(size="4MiB") as arena:
        arena["key"] = np.arange(1000)
        assert arena["key"][7] == 7 and not count("STARTED")
        for device in [1, "cuda:1", 0]:
            arena.pin(device=device)
        assert [count(each) for each in ("CONTEXTS_0", "CONTEXTS_1", "REGISTERED")] == [0, 1, 2]
    assert (count("CONTEXTS_1"), count("REGISTERED")) == (0, 0)


@on_fake_cuda
def test_each_block_and_value_lies_within_one_registration():
    arena = pinhold.Arena(size="160MiB")
    arena["before"] = np.arange(100_000)
    assert not is_pinned(arena["before"])
    arena.pin(0)
    arena["after"] = b"\x07" * 300
    block = arena.alloc("70MiB")
    assert is_pinned(arena["before"]) and is_pinned(arena.view("after")) and is_pinned(block)
    kept = arena["before"]
    arena.close()
    assert not is_pinned(kept) and kept[-1] == 99_999


@on_fake_cuda
def test_a_forked_child_leaves_the_driver_alone():
    arena = pinhold.Arena(size="4MiB")
    arena.pin(0)

    def work():
        arena["child"] = np.arange(1000)
        assert count("CALLS_IN_CHILDREN") == 0
        with pytest.raises(OSError, match="forked after its parent"):
            arena.pin(0)
        calls = count("CALLS_IN_CHILDREN")
        arena.close()
        assert count("CALLS_IN_CHILDREN") == calls

    with Child(work):
        pass
    assert is_pinned(arena["child"])


@on_fake_cuda
def test_what_cannot_be_pinned_says_why():
    arena = pinhold.Arena(size="4MiB")
    arena["key"] = np.arange(1000)
    for device in ["cpu", "cuda", "cuda:x", -1, 2**40, None, True]:
        with pytest.raises(ValueError, match="cannot pin the arena for"):
            arena.pin(device)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with pytest.raises(OSError, match="CUDA finds no GPU"):
        arena.pin(0)
    del os.environ["CUDA_VISIBLE_DEVICES"]
    with pytest.raises(FileNotFoundError, match="there is no GPU 2"):
        arena.pin(2)
    knob("ROOM").value = 0
    with pytest.raises(MemoryError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        arena.pin(0)
    knob("ROOM").value, knob("READ_ONLY").value = 1 << 30, 0
    with pytest.warns(RuntimeWarning, match="values are not.*cannot pin read-only memory"):
        arena.pin(0)
    assert is_pinned(arena.alloc(5000)) and not is_pinned(arena["key"])
    arena.close()
    with pytest.raises(ValueError, match="closed"):
        arena.pin(0)


def test_without_a_driver_or_a_gpu_the_error_names_the_cause(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    said = python("""
        import pinhold
        try:
            pinhold.Arena(size="1MiB").pin(0)
        except OSError as error:
            print(error)
    """)
    assert "cannot load CUDA's driver" in said or "CUDA finds no GPU" in said
