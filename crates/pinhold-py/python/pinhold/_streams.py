"""The streams of random numbers that a dataset can draw from."""

import ctypes
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from operator import call
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

# NumPy would import this at first use, which hangs a child that another thread forks meanwhile.
import numpy.random

from ._tensors import ADDRESSES

# Bounds on the search for generators, since a dataset may hold millions of objects.
MAX_OBJECTS = 5000
MAX_MEMBERS = 100


# What `random.Random` is built on.
_TWISTER = random.Random.__mro__[1]


class Stream(NamedTuple):
    save: Callable[[], Any]
    restore: Callable[[Any], object]
    # The memory that holds the state, where that is known. Saving takes far longer than reading it.
    memory: tuple[Any, ...] = ()


class Streams:
    """Python's, NumPy's and torch's global streams, and the generators that a dataset refers to."""

    def __init__(self, dataset: object) -> None:
        torch = sys.modules.get("torch")
        shared = [
            getattr(each, "__self__", None) for each in (random.getstate, np.random.get_state)
        ]
        reachable = _reachable([dataset, *shared, torch and torch.default_generator])
        self.streams = [*filter(None, map(_stream, reachable))]
        self.memory = [part for stream in self.streams for part in stream.memory]
        self.saves = [stream.save for stream in self.streams if not stream.memory]

    def mark(self) -> list[object]:
        """Something that `==` can compare, and that changes whenever a stream moves."""
        return [b"".join(self.memory), *map(call, self.saves)]

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        before = [stream.save() for stream in self.streams]
        try:
            yield
        finally:
            for stream, state in zip(self.streams, before, strict=True):
                if stream.save() != state:
                    stream.restore(state)


def _pickled(save: Callable[[], Any], restore: Callable[[Any], object], *memory: Any) -> Stream:
    return Stream(lambda: pickle.dumps(save()), lambda state: restore(pickle.loads(state)), memory)


def _stream(value: Any) -> Stream | None:
    kind = type(value)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        is_usual = kind.getstate is random.Random.getstate
        return Stream(value.getstate, value.setstate, (_body(value, _TWISTER),) * is_usual)
    if issubclass(kind, np.random.RandomState):
        memory = _memory_of(value._bit_generator)
        memory += [_body(value, np.random.RandomState)] if memory else []
        return _pickled(partial(value.get_state, legacy=False), value.set_state, *memory)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return _pickled(lambda: bits.state, partial(setattr, bits, "state"), *_memory_of(bits))
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Generator):
        return Stream(
            partial(_state_of, value, len(value.get_state())),
            lambda state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )
    return None


def _state_of(generator: Any, length: int) -> bytes:
    state = generator.get_state()
    start = state.data_ptr()
    return ADDRESSES[start : start + length].tobytes()


def _memory_of(bits: object) -> list[Any]:
    """NumPy's own bit generators keep their state inside the object. Others may not."""
    return [_body(bits, type(bits))] if type(bits).__module__.startswith("numpy.") else []


def _body(value: object, kind: type) -> Any:
    """A live view of the fields that an object has as a `kind`, which is a class written in C."""
    start = object.__basicsize__
    body: Any = (ctypes.c_char * (kind.__basicsize__ - start)).from_address(id(value) + start)
    body.owner = value
    return body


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
        yield from value.__defaults__ or ()
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                yield cell.cell_contents
    elif kind is MethodType:
        yield from (value.__self__, value.__func__)
    elif kind is partial:
        yield from (value.func, value.args, value.keywords)
    elif not issubclass(kind, ModuleType | type):
        yield from list(namespace(value).values())
        yield from (getattr(kind, name, None) for name in ("__getitem__", "__call__", "forward"))


def namespace(value: object) -> Mapping[str, object]:
    """An object's attributes, found without running any of its code."""
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}
