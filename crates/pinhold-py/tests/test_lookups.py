"""Getting many values at once, and making a missing one once."""

import numpy as np
import pytest

import pinhold


def test_get_many_gives_what_get_gives(arena):
    arena.update({key: key * 2 for key in range(0, 100, 2)})
    arena.update({"1": np.arange(3), b"1": b"raw"})
    assert arena.get_many(np.arange(100), -1) == [arena.get(key, -1) for key in range(100)]
    array, raw, missing = arena.get_many(iter(["1", b"1", 1]))
    assert array.tolist() == [0, 1, 2]
    assert (array.flags.writeable, raw, missing) == (False, b"raw", None)
    assert arena.get_many(["1"], copy=True)[0].flags.writeable
    assert arena.get_many([]) == []


def test_get_many_refuses_what_is_no_keys(arena):
    for keys in ["key", b"key", [1.5], 7]:
        with pytest.raises(TypeError):
            arena.get_many(keys)


def test_get_many_keeps_no_view_of_what_it_copies():
    arena = pinhold.Arena(size="1MiB", max_views=32)
    arena["key"] = b"value"
    assert arena.get_many(["key"] * 1000) == [b"value"] * 1000
