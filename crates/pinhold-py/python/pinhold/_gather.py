"""Batches of cached samples that are never made one by one.

A sample's pickle is read as an outline, with a `Part` for each array and tensor. torch collates the
outlines, which gives its own containers, and one native call copies each column of parts.
"""

import io
import math
import pickle
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from . import _values
from ._arena import ABSENT
from ._job import HITS
from ._native import Rows
from ._request import Request
from ._tensors import Allocate, Shape, new_batch

# How many outlines are remembered, and the longest pickle that one may come from.
MAX_OUTLINES = 4096
MAX_PICKLE_LEN = 1024
# After a batch that cannot be gathered, this many are not tried.
BACK_OFF = 64


class Gatherer:
    """Makes what `default_collate` would make of samples that are all cached."""

    def __init__(self) -> None:
        self._outlines: dict[bytes, Any] = {}
        self._to_skip = 0
        self._was_cached = False

    def batch(self, request: Request, allocate: Allocate) -> Any:
        """Gives `ABSENT` if the samples must be loaded and collated."""
        cache, count = request.cache, len(request.numbers)
        if self._to_skip or not cache.trusts_any():
            self._to_skip = max(self._to_skip - 1, 0)
            return ABSENT
        # Whatever goes wrong, the usual way then makes the batch or raises torch's own error.
        try:
            rows = Rows.find(cache.arena, request.keys, self._was_cached, cache.fetched)
            self._was_cached = rows is not None
            if rows is None:
                return ABSENT
            # Where the samples differ only in their parts, one pickle stands for them all.
            if not cache.trusts(pickles := rows.pickles()):
                return ABSENT
            # `collate` changes no outline, and shares only immutable values with one.
            known = self._outlines
            outlines = [known[each] if each in known else self._read(each) for each in pickles]
            batch = _collate(outlines, partial(_stack, rows, count, allocate), count)
        except Exception:
            self._to_skip = BACK_OFF
            return ABSENT
        cache.counts.add(HITS, count)
        return batch

    def _read(self, pickled: bytes) -> Any:
        outline = _Outliner(io.BytesIO(pickled)).load()
        if len(self._outlines) < MAX_OUTLINES and len(pickled) <= MAX_PICKLE_LEN:
            self._outlines[pickled] = outline
        return outline


class Unusual(Exception):
    """The samples are not of a kind that can be gathered."""


class Part:
    """An array or a tensor in an outline: its part of the stored value, and its layout in items."""

    # A tensor as a dict's key is not collated, so its part would end up in the batch.
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, number: int, dtype: Any, shape: Shape, strides: Shape) -> None:
        self.number, self.dtype, self.shape, self.strides = number, dtype, shape, strides
        self.is_contiguous = strides == _dense_strides(shape, range(len(shape)))
        self.span = 1 + sum(
            (extent - 1) * step for extent, step in zip(shape, strides, strict=True)
        )


def _dense_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of items without gaps, whose axes have this order from the outermost in."""
    strides = {axis: math.prod(shape[a] for a in order[at + 1 :]) for at, axis in enumerate(order)}
    return tuple(strides[axis] for axis in range(len(shape)))


# These stand in for the members of `_values.Reader`. Their caches make equal parts one object.
@lru_cache(MAX_OUTLINES)
def _array(number: int, dtype: str, shape: Shape, order: Shape) -> Part:
    converted = torch.as_tensor(np.empty(0, dtype))
    if converted.device.type != "cpu":
        raise Unusual
    return Part(number, converted.dtype, shape, _dense_strides(shape, order))


@lru_cache(MAX_OUTLINES)
def _tensor(number: int, dtype: str, shape: Shape, strides: Shape, _grad: bool) -> Part:
    return Part(number, getattr(torch, dtype), shape, strides)


def _array_subclass(array: Part, kind: type, _attributes: object) -> Part:
    if kind is not np.memmap:
        raise Unusual
    return array


READERS = {
    "Reader.array": _array,
    "Reader.tensor": _tensor,
    "Reader.array_subclass": _array_subclass,
}
NUMPY_MAKERS = ("dtype", "scalar", "memmap")


class _Outliner(pickle.Unpickler):
    """Refuses every class whose own code could meet a `Part` in the place of an array."""

    def find_class(self, module: str, name: str) -> Any:
        if module == _values.__name__:
            return READERS[name]
        found = super().find_class(module, name)
        is_numpys = module.partition(".")[0] == "numpy" and name in NUMPY_MAKERS
        is_namedtuple = getattr(found, "__bases__", ()) == (tuple,) and "_fields" in vars(found)
        if not (is_numpys or is_namedtuple):
            raise Unusual
        return found


def _collate(outlines: list[Any], stack: Callable[..., Any], count: int) -> Any:
    """`outlines` has one for each of `count` samples, or one for all."""
    first = outlines[0]
    # For rows of tokens, torch's search for the way to collate each member is a tenth of the work.
    if len(outlines) == 1 and type(first) is dict and set(map(type, first.values())) == {Part}:
        return {key: stack([part]) for key, part in first.items()}
    functions: dict[Any, Any] = {Part: stack}
    for kind, function in default_collate_fn_map.items():
        functions[kind] = partial(_collate_atoms, function, count // len(outlines))
    return collate(outlines, collate_fn_map=functions)


def _collate_atoms(function: Callable[..., Any], repeats: int, column: Any, **options: Any) -> Any:
    """Collates numbers or strings, which are in the outlines themselves."""
    # torch passes a column on if it starts with a string, whatever else is in it.
    if isinstance(column[0], str | bytes) and not set(map(type, column)) <= {str, bytes}:
        raise Unusual
    return function(column * repeats, **options)


def _stack(rows: Rows, count: int, allocate: Allocate, column: Any, **_: Any) -> Any:
    part = column[0]
    if column.count(part) != len(column) or 0 in part.shape:
        raise Unusual
    shape = (count, *part.shape) if part.is_contiguous else (count, part.span)
    batch, target = new_batch(shape, part.dtype, allocate if part.is_contiguous else None)
    rows.gather(part.number, target, torch.get_num_threads())
    if part.is_contiguous:
        return batch
    samples = [row.as_strided(part.shape, part.strides) for row in batch.unbind()]
    return collate(samples, collate_fn_map=default_collate_fn_map)
