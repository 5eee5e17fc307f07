"""What `_plain` does for one sample, done for all samples of a batch at once.

A column is the members that the samples have in one place. Each step runs over a whole column
inside the interpreter's own loops. The one private copy that is made of the items is the batch.
"""

import pickle
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, repeat
from operator import attrgetter, countOf, eq, itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from . import _plain
from ._native import address_of, stack
from ._plain import NotPlain
from ._tensors import Allocate, new_batch

ARRAY_FACTS = attrgetter("dtype.char", "dtype.isbuiltin", "shape", "strides")
TENSOR_FACTS = attrgetter("dtype", "shape", "is_cpu", "requires_grad")


def take_apart(
    samples: list[Any], stamp: bytes, allocate: Allocate
) -> tuple[Any, list[bytes], list[memoryview]]:
    """What `default_collate` makes of plain samples of one layout, and their parts.

    Those are each sample's pickle, or one for all, and the bytes of each of the batch's tensors,
    with a row for each sample.
    """
    writer = _Writer(allocate)
    writer.write(samples)
    # One object twice in a sample must come back as one, which takes a pickler.
    if any(any(map(eq, *pair)) for pair in combinations(writer.places, 2)):
        raise NotPlain
    # torch meets the columns in the writer's order.
    tensors = iter(writer.tensors)
    stacked = dict.fromkeys((np.ndarray, torch.Tensor), lambda _, **__: next(tensors))
    batch = collate(samples, collate_fn_map=default_collate_fn_map | stacked)
    code: list[Any] = [_plain.START, *writer.code, pickle.STOP, stamp]
    if set(map(type, code)) == {bytes}:
        return batch, [b"".join(code)], writer.parts
    pieces = (repeat(each) if isinstance(each, bytes) else each for each in code)
    return batch, list(map(b"".join, zip(*pieces, strict=False))), writer.parts


class _Writer:
    def __init__(self, allocate: Allocate) -> None:
        self.allocate = allocate
        # Opcodes for all samples, or a list with those of each.
        self.code: list[bytes | list[bytes]] = []
        self.tensors: list[Any] = []
        self.parts: list[memoryview] = []
        # For each column of mutable members, their addresses.
        self.places: list[list[int]] = []

    def write(self, column: Sequence[Any]) -> None:
        kind, first, part = _only(column, type), column[0], len(self.parts) + 1
        if kind in _plain.ATOMS:
            opcodes = _plain.label_opcodes if kind is int else _plain.opcodes
            self.code.append(list(map(opcodes, column)))
        elif kind in _plain.NUMPY_SCALARS:
            self.code.append([_plain.scalar_opcodes(kind, each.tobytes()) for each in column])
        elif kind in (dict, tuple, list) and len(first) <= _plain.MAX_MEMBERS:
            if kind is not tuple:
                self.claim(map(id, column))
            (self.write_dicts if kind is dict else self.write_sequences)(column)
        elif kind is np.ndarray and first.flags.c_contiguous and _plain.is_usual(first.dtype):
            _only(column, ARRAY_FACTS)
            self.code.append(_plain.array_call(part, first.dtype, first.shape))
            self.stack(map(address_of, column), first.shape, getattr(torch, first.dtype.name))
        elif kind is torch.Tensor and first.is_contiguous():
            dtype, shape, is_cpu, grad = _only(column, TENSOR_FACTS)
            # Equal shapes give contiguous tensors equal strides, except along axes of one item.
            _only(column, kind.stride if 1 in shape else kind.is_contiguous)
            # To read `__dict__` would make one for each tensor, and work for the collector.
            has_attributes = any(map(object.__getstate__, column))
            if grad or has_attributes or not is_cpu or any(map(kind.is_neg, column)):
                raise NotPlain
            self.code.append(_plain.tensor_call(part, dtype, shape, first.stride())[0])
            self.stack(map(kind.data_ptr, column), shape, dtype)
        else:
            raise NotPlain

    def write_dicts(self, column: Sequence[Any]) -> None:
        self.code.append(pickle.EMPTY_DICT + pickle.MARK)
        for key in _only(column, tuple):
            if type(key) not in (str, int):
                raise NotPlain
            self.code.append(_plain.label_opcodes(key))
            self.write(list(map(itemgetter(key), column)))
        self.code.append(pickle.SETITEMS)

    def write_sequences(self, column: Sequence[Any]) -> None:
        self.code.append(pickle.MARK)
        for members in zip(*column, strict=True):
            self.write(members)
        self.code.append(pickle.TUPLE if type(column[0]) is tuple else pickle.LIST)

    def stack(self, addresses: Iterable[int], shape: Sequence[int], dtype: Any) -> None:
        starts = self.claim(addresses)
        tensor, target = new_batch((len(starts), *shape), dtype, self.allocate)
        stack(starts, len(target) // len(starts), target, torch.get_num_threads())
        self.tensors.append(tensor)
        self.parts.append(target)

    def claim(self, addresses: Iterable[int]) -> list[int]:
        """A dataset that loads each sample into one buffer has overwritten all but the last."""
        self.places.append(places := list(addresses))
        if len(distinct := set(places)) < len(places) or 0 in distinct:
            raise NotPlain
        return places


def _only(column: Sequence[Any], fact: Callable[[Any], Any]) -> Any:
    """The fact that holds for all members. Keeping each one's would make work for the collector."""
    first = fact(column[0])
    if countOf(map(fact, column), first) < len(column):
        raise NotPlain
    return first
