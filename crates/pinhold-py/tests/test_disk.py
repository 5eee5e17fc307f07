"""An arena with a disk."""

import gc
import pickle
import shutil

import numpy as np
import pytest

import pinhold
from support import Samples, firsts, python


@pytest.fixture
def create(tmp_path):
    def create(name="test", disk=tmp_path / "disk", **options):
        return pinhold.Arena(name, size="2MiB", disk=disk, **{"disk_size": "64MiB"} | options)

    return create


def reboot(arena):
    arena.close()
    pinhold.Arena.remove(arena.name)


def test_a_mapping_larger_than_memory_outlasts_its_arena(create, tmp_path):
    arena = create()
    arena.update({key: np.full(10_000, key) for key in range(100)})
    arena["text"], arena[3] = b"x" * 5000, "replaced"
    del arena[4]
    arena.flush()
    assert arena.disk == tmp_path / "disk"
    assert pickle.loads(pickle.dumps(arena)).disk == arena.disk
    assert python("import pinhold; print(pinhold.Arena('test')[99][0])").strip() == "99"
    shutil.copytree(arena.disk, tmp_path / "copy")
    reboot(arena)
    for arena in (create(), create("other", tmp_path / "copy")):
        assert (len(arena), 4 in arena, arena[3]) == (100, False, "replaced")
        assert set(arena) == {*range(100), "text"} - {4}
        assert arena.view("text") == b"x" * 5000
        # The copies together are larger than memory.
        found = arena.get_many(range(4, 100), copy=True)
        assert found[0] is None
        assert all((array == key).all() for key, array in enumerate(found[1:], 5))
        assert arena.get_or_put(98, lambda: 1 / 0)[0] == 98
        disk = arena.disk_stats()
        assert disk["keys_in_memory"] < disk["keys"] == 100 and disk["reads"] > 90
        arena.clear()
        arena.compact()
        assert arena.disk_stats()["used_bytes"] < 20_000


def test_bad_options_and_a_full_disk_are_named(create, tmp_path):
    with pytest.raises(ValueError, match="give both"):
        create(disk_size=None)
    with pytest.raises(ValueError, match="1 MiB to 8 TiB"):
        create(disk_size=5)
    with pytest.raises(TypeError):
        create(disk=5)
    arena = create(disk_size="1MiB")
    with pytest.raises(OSError, match="Open or remove that"):
        create("other")
    with pytest.raises(MemoryError, match="disk_size"):
        arena.update({key: bytes(100_000) for key in range(20)})
    assert len(arena) == 7
    cached = pinhold.CachedDataset([bytes(200_000)], arena)
    with pytest.warns(UserWarning, match="disk_size"):
        assert cached[0] == bytes(200_000)
    with pinhold.Arena(size="1MiB") as plain:
        assert (plain.disk, plain.disk_stats(), plain.flush()) == (None, None, None)


def test_a_named_dataset_is_still_cached_and_an_unnamed_one_is_cleared(create, tmp_path):
    samples = Samples(tmp_path / "log", count=200, size=10_000)
    arena = create()
    pinhold.CachedDataset(samples, arena, name="set", check=False).warm(progress=False)
    assert samples.loads() == list(range(200))
    # This job leaves its keys behind, as it would in a power cut.
    script = """
        import os, pinhold
        cached = pinhold.CachedDataset(range(5), pinhold.Arena("test"))
        cached[3], os._exit(0)
    """
    python(script)
    assert len(arena) == 201
    gc.collect()
    reboot(arena)

    arena = create()
    cached = pinhold.CachedDataset(samples, arena, name="set", check=False)
    assert (len(arena), cached.stats()["samples"], arena.disk_stats()["reads"]) == (200, 200, 0)
    assert firsts(cached) == list(range(200)) and samples.loads() == []
    assert arena.drop_dataset("set") == 200
