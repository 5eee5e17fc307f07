"""The streams of random numbers that a dataset can draw from."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

# NumPy would import this at first use, which hangs a child that another thread forks meanwhile.
import numpy.random

# Bounds on the search for generators, since a dataset may hold millions of objects.
MAX_OBJECTS = 5000
MAX_MEMBERS = 100


class Stream(NamedTuple):
    save: Callable[[], Any]
    restore: Callable[[Any], object]


class Streams:
    """Python's, NumPy's and torch's global streams, and the generators that a dataset refers to."""

    def __init__(self, dataset: object) -> None:
        numpys = _pickled(partial(numpy.random.get_state, legacy=False), numpy.random.set_state)
        self.streams = [Stream(random.getstate, random.setstate), numpys]
        torch = sys.modules.get("torch")
        reachable = _reachable([dataset, torch and torch.default_generator])
        self.streams += filter(None, map(_stream, reachable))

    def state(self) -> list[Any]:
        """The state of every stream, in a form that `==` can compare."""
        return [stream.save() for stream in self.streams]

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        before = self.state()
        try:
            yield
        finally:
            for stream, state in zip(self.streams, before, strict=True):
                if stream.save() != state:
                    stream.restore(state)


def _pickled(save: Callable[[], Any], restore: Callable[[Any], object]) -> Stream:
    return Stream(lambda: pickle.dumps(save()), lambda state: restore(pickle.loads(state)))


def _stream(value: Any) -> Stream | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Stream(value.getstate, value.setstate)
    if issubclass(kind, np.random.RandomState):
        return _pickled(partial(value.get_state, legacy=False), value.set_state)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return _pickled(lambda: bits.state, partial(setattr, bits, "state"))
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Generator):
        return Stream(
            lambda: value.get_state().numpy().tobytes(),
            lambda state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )
    return None


def _reachable(roots: list[object]) -> list[object]:
    """The objects that can be reached from `roots`, nearest first."""
    found, seen = list(roots), set(map(id, roots))
    for value in found:
        for member in islice(_members(value), MAX_MEMBERS):
            if id(member) not in seen and not isinstance(member, str | bytes | int | float):
                seen.add(id(member))
                found.append(member)
        if len(found) > MAX_OBJECTS:
            break
    return found


def _members(value: Any) -> Iterable[object]:
    kind = type(value)
    if kind in (list, tuple):
        yield from value[:MAX_MEMBERS]
    elif issubclass(kind, dict):
        yield from list(islice(dict.values(value), MAX_MEMBERS))
    elif kind is FunctionType:
        yield from map(value.__globals__.get, value.__code__.co_names)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif kind is partial:
        yield from (value.func, value.args, value.keywords)
    elif not issubclass(kind, ModuleType | type):
        yield from attributes(value)
        yield from (getattr(kind, name, None) for name in ("__getitem__", "__call__", "forward"))


def attributes(value: object) -> list[object]:
    """The values of an object's attributes, found without running any of its code."""
    try:
        return list(object.__getattribute__(value, "__dict__").values())
    except AttributeError:
        return []
