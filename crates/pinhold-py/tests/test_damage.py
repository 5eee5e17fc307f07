"""No value in an arena crashes the interpreter, except through pickle."""

import os
import pickle
import random
import struct
import warnings

import numpy as np
import pytest

from support import Child, frame, mapping_of, stored_call

SEED, ROUNDS = int(os.environ.get("FRAME_SEED", 1)), int(os.environ.get("FRAME_ROUNDS", 5000))
NAMES = [b"<f4", b"|b1", b">c16", b"<U2", b"|S3", b"<M8[s]", b"<m8[25ms]", b"<q", b"<f16"]
# What NumPy reads in a dtype's name.
SIGNS = b"<>|=OTVUSMma?bifcq0123456789[]()/, sDW"


def store(arena, value):
    """Stores raw bytes as Rust or C would. Python's own store would wrap them in a frame."""
    arena[b"k"] = b"\0" + value[1:]
    with open(f"/proc/self/fd/{arena._fileno()}", "r+b", buffering=0) as file:
        file.seek(offset_of(arena.view(b"k")))
        file.write(value[:1])


def offset_of(view):
    _, _, offset = mapping_of(np.frombuffer(view, np.uint8).ctypes.data)
    return offset


def array_frame(name, shape, order, items):
    axes = len(shape)
    return frame(1, struct.pack(f"<B{axes}B{axes}Q", axes, *order, *shape) + name, items)


def mutate(rng, value, signs, end):
    """Changes a few bytes before `end`."""
    value = bytearray(value)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(end, len(value)) + 1)
        count = rng.choice([1, 1, 1, 2, 8])
        put = rng.choice([count, count, count, 0, 1])
        value[at : at + count] = rng.choices(signs, k=put)
    return bytes(value)


def damaged_frame(rng):
    name, shape = rng.choice(NAMES), [rng.randint(1, 2) for _ in range(rng.randint(0, 9))]
    order = rng.sample(range(len(shape)), len(shape))
    items = rng.randbytes(int(np.prod(shape)) * np.dtype(name).itemsize)
    if rng.random() < 0.5:
        return array_frame(mutate(rng, name, SIGNS, len(name)), shape, order, items)
    value = array_frame(name, shape, order, items) if rng.random() < 0.9 else frame(0, items)
    value = value[:8] + mutate(rng, value[8:], b"\0\0\0\1\1\2\x08\x40\x7f\x80\xff", 110)
    # What a pickle does is its own affair.
    return value if value[10:12] != b"\2\0" else damaged_frame(rng)


def test_a_damaged_frame_is_a_value_error_or_lies_inside_the_value(arena):
    def read_all():
        rng, outcomes = random.Random(SEED), set()
        warnings.simplefilter("error")
        for _ in range(ROUNDS):
            stored = damaged_frame(rng)
            store(arena, stored)
            try:
                value = arena.get(b"k", copy=rng.choice([None, True]))
            except ValueError as error:
                assert "cannot read the value" in str(error), stored
                value = None
            outcomes.add(type(value))
            if isinstance(value, np.ndarray):
                assert value.dtype.kind in "biufcmMSU", stored
                assert stored.endswith(value.ravel("K").tobytes()), stored
        assert outcomes == {type(None), bytes, np.ndarray}

    with Child(read_all):
        pass


@pytest.mark.parametrize("name", [b"<M8[s/0]", b"<m8[0s]", b"<f4,<f4", b"(2,)<f4", b"|V8", b"|a8"])
def test_only_names_that_the_package_writes_reach_numpy(arena, name):
    def read():
        with pytest.raises(ValueError, match="not whole"):
            arena[b"k"]

    store(arena, array_frame(name, [1], [0], bytes(8)))
    with Child(read):
        pass


@pytest.mark.parametrize("dtype", ["O", np.dtype([("field", "O")])], ids=["plain", "field"])
def test_stored_bytes_are_never_taken_for_pointers(arena, dtype):
    def read():
        with pytest.raises(pickle.UnpicklingError, match="pointers"):
            repr(arena[b"k"])

    store(arena, frame(2, stored_call("array", 1, dtype, (1,), (0,)), b"\x11" * 8))
    with Child(read):
        pass
