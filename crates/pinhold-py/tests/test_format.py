"""What is stored, byte for byte. Later releases must read all of this, so none of it may change."""

import pickle
import struct

import numpy as np
import pytest
from PIL import Image

from pinhold import CachedDataset
from support import command, frame, stored_call


def test_keys(arena):
    arena.update(dict.fromkeys([b"raw", "text", -7, b"py1.int:7", b"py1.int:07"], b""))
    stored = b"raw py1.str:text py1.int:-7 py1.bytes:py1.int:7 py1.int:07"
    assert set(command("keys").split()) == set(stored.split())


def test_a_named_datasets_keys(arena):
    CachedDataset([0, 1, 2], arena, name="a/b")[-1]
    assert list(arena) == [b"py1.dataset:a%2Fb/3/-1"]


def test_a_stamp_follows_the_pickle_of_a_named_sample(arena):
    CachedDataset([7], arena, name="a")[0]
    stored = command("get", "py1.dataset:a/1/0")
    assert stored == frame(2, b"\x80\x05K\x07." + stored[-25:-1] + b"!")


def test_samples_without_a_stamp_are_used(arena):
    for index in range(3):
        command("put", f"py1.dataset:a/3/{index}", given=frame(2, pickle.dumps(index + 7, 5)))
    cached = CachedDataset([7, 8, 9], arena, name="a")
    assert (list(cached), cached.stats()["hits"]) == ([7, 8, 9], 3)


ARRAY = np.arange(6, dtype="<u2").reshape(3, 2).T
DESCRIPTION = b"\x02" + b"\x01\x00" + struct.pack("<2Q", 2, 3) + b"<u2"
ITEMS = bytes([0, 0, 1, 0, 2, 0, 3, 0, 4, 0, 5, 0])


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (b"plain", b"plain"),
        (b"\x93pinhold", b"\x93pinhold\1\0\0\0\1\0\0\0\x08\0\0\0\0\0\0\0\x93pinhold"),
        (ARRAY, frame(1, DESCRIPTION, ITEMS)),
        (7, frame(2, b"\x80\x05K\x07.")),
    ],
    ids=["bytes", "bytes with the magic", "array", "pickle"],
)
def test_values(arena, value, stored):
    arena[b"out"] = value
    assert command("get", "out") == stored
    command("put", "in", given=stored)
    assert type(arena[b"in"]) is type(value)
    np.testing.assert_array_equal(arena[b"in"], value, strict=True)


def test_what_pickles_call(arena):
    def read(pickled):
        command("put", "in", given=frame(2, pickled, ITEMS))
        return arena[b"in"]

    array = stored_call("array", 1, "<u2", (2, 3), (1, 0))
    np.testing.assert_array_equal(read(array), ARRAY, strict=True)
    subclass = read(stored_call("array_subclass", ARRAY, np.memmap, {"unit": "m"}))
    assert (type(subclass), subclass.unit, subclass.tolist()) == (np.memmap, "m", ARRAY.tolist())
    image = read(stored_call("rgba_palette", pickle.dumps(Image.new("P", (1, 1))), b"\1\2\3\4"))
    assert image.convert("RGBA").tobytes() == b"\1\2\3\4"


@pytest.mark.parametrize(
    ("stored", "words"),
    [
        (b"\x93pinhold\2\0" + frame(0, b"")[10:], "version 2"),
        (frame(3, b""), "kind 3"),
        (b"\x93pinhold", "not whole"),
        (frame(0), "not whole"),
        (frame(0, b"abc")[:-1], "not whole"),
        (frame(0, b"")[:16] + b"\xff" * 8, "not whole"),
        (frame(1, DESCRIPTION), "not whole"),
        (frame(1, DESCRIPTION, ITEMS[:-2]), "not whole"),
        (frame(1, DESCRIPTION.replace(b"\1\0", b"\1\1", 1), bytes(18)), "not whole"),
        (frame(1, b"\0O", bytes(8)), "not whole"),
    ],
    ids=range(10),
)
def test_a_frame_that_is_unknown_or_damaged_is_an_error(arena, stored, words):
    command("put", "in", given=stored)
    with pytest.raises(ValueError, match=words):
        arena[b"in"]
