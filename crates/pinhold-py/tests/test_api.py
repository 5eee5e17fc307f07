"""The public names and signatures. Programs rely on them, so this list may only gain."""

import inspect

import pinhold

SIGNATURES = """\
Arena(name=None, *, size=None, when_full='refuse', temporary=False, folder=None, mode=384, \
owner=None, claim_timeout=300, lock_timeout=10, max_clients=None, max_views=None, disk=None, \
disk_size=None)
Arena.alloc(self, /, size)
Arena.claim(self, /, handle)
Arena.clear(self, /)
Arena.close(self, /)
Arena.compact(self, /)
Arena.counters(self, /)
Arena.datasets(self)
Arena.disk
Arena.disk_stats(self, /)
Arena.drop_dataset(self, name)
Arena.flush(self, /)
Arena.folder
Arena.get(self, key, /, default=None, *, copy=None)
Arena.get_many(self, keys, /, default=None, *, copy=None)
Arena.get_or_put(self, key, make, /, *, copy=None)
Arena.items(self)
Arena.keys(self)
Arena.list()
Arena.name
Arena.pin(self, device)
Arena.pop(self, key, default=...)
Arena.popitem(self)
Arena.remove(name, *, folder=None)
Arena.setdefault(self, key, default=None)
Arena.size
Arena.stats(self, /)
Arena.update(self, other=(), /, **kwds)
Arena.values(self)
Arena.view(self, /, key)
Block.export(self, /)
Block.free(self, /)
CachedDataset(dataset, arena, *, name=None, transform=None, copy=True, check=True)
CachedDataset.arena
CachedDataset.clear(self)
CachedDataset.dataset
CachedDataset.name
CachedDataset.stats(self)
CachedDataset.warm(self, *, workers=0, indexes=None, progress=True)
"""


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def signature(member):
    """Without types, and with `...` for a default that only marks an argument as left out."""
    if not callable(member):
        return ""
    parameters = [
        each.replace(annotation=each.empty, default=...)
        if type(each.default) is object
        else each.replace(annotation=each.empty)
        for each in inspect.signature(member).parameters.values()
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def test_names_and_signatures():
    assert pinhold.__all__ == [*public(pinhold), "__version__"]
    lines = []
    for name in public(pinhold):
        kind = getattr(pinhold, name)
        assert kind.__module__ == "pinhold"
        # Only an arena makes blocks.
        lines += [] if kind is pinhold.Block else [name + signature(kind)]
        lines += [f"{name}.{each}{signature(getattr(kind, each))}" for each in public(kind)]
    assert lines == SIGNATURES.splitlines()


def test_attributes_of_instances(arena):
    cached = pinhold.CachedDataset([], arena)
    assert public(arena) == public(pinhold.Arena)
    assert set(public(cached)) - set(public(pinhold.CachedDataset)) == {"transform"}
    figures = "keys hits misses evictions free_bytes keyed_bytes exported_bytes"
    assert list(arena.stats()) == figures.split()
