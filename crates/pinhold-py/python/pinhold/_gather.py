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
from torch.utils.data import Subset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from . import _values
from ._arena import ABSENT
from ._collate import is_torchs
from ._dataset import CachedDataset
from ._native import Rows
from ._tensors import Shape, bytes_of

# How many outlines are remembered, and the longest pickle that one may come from.
MAX_OUTLINES = 4096
MAX_PICKLE_LEN = 1024
# After a batch that cannot be gathered, this many are not tried.
BACK_OFF = 64

# Gives an untyped storage of so many bytes, or None.
Allocate = Callable[[int], Any]


def can_gather(dataset: Any) -> bool:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return isinstance(dataset, CachedDataset) and all(
        map(is_torchs, default_collate_fn_map.values())
    )


class Gatherer:
    """Makes what `default_collate` would make of a `CachedDataset`'s samples, or of a subset's."""

    def __init__(self) -> None:
        self._outlines: dict[bytes, Any] = {}
        self._to_skip = 0

    def batch(self, dataset: Any, indexes: Any, allocate: Allocate | None) -> Any:
        """Gives `ABSENT` if the samples must be loaded and collated in the usual way."""
        if self._to_skip:
            self._to_skip -= 1
            return ABSENT
        # Whatever goes wrong, the usual way then makes the batch or raises torch's own error.
        try:
            cached, indexes = _beneath_subsets(dataset, indexes)
            keys = cached._batch_keys(indexes)
            if not keys or (rows := Rows.find(cached.arena, keys)) is None:
                return ABSENT
            if not cached._trusts(pickles := rows.pickles()):
                return ABSENT
            functions = {Part: partial(_stack, rows, allocate), **default_collate_fn_map}
            functions |= {kind: _strings for kind in (str, bytes) if kind in functions}
            batch = collate(self._outlines_of(pickles), collate_fn_map=functions)
        except Exception:
            self._to_skip = BACK_OFF
            return ABSENT
        cached._count_hits(len(keys))
        return batch

    def _outlines_of(self, pickles: list[bytes]) -> list[Any]:
        """`collate` changes no sample, and shares only immutable values with one."""
        known = self._outlines
        return [known[each] if each in known else self._read(each) for each in pickles]

    def _read(self, pickled: bytes) -> Any:
        outline = _Outliner(io.BytesIO(pickled)).load()
        if len(self._outlines) < MAX_OUTLINES and len(pickled) <= MAX_PICKLE_LEN:
            self._outlines[pickled] = outline
        return outline


class Unusual(Exception):
    """The samples are not of a kind that can be gathered."""


def _beneath_subsets(dataset: Any, indexes: Any) -> tuple[CachedDataset, list[Any]]:
    # An iterator could be read only once.
    if not isinstance(indexes, list | tuple | np.ndarray):
        raise Unusual
    while type(dataset) is Subset:
        dataset, indexes = dataset.dataset, [dataset.indices[index] for index in indexes]
    if type(indexes[0]) is not int:
        indexes = [each.item() if _is_integer(each) else each for each in indexes]
    return dataset, indexes


def _is_integer(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return bool(index.ndim == 0 and index.dtype in (torch.int32, torch.int64))
    return isinstance(index, np.generic) and index.dtype.kind in "iu"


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
        self.item_size = torch.empty(0, dtype=dtype, device="cpu").element_size()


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


def _strings(column: Any, **_: Any) -> Any:
    """torch passes a column on if it starts with a string, whatever else is in it."""
    if not set(map(type, column)) <= {str, bytes}:
        raise Unusual
    return column


def _stack(rows: Rows, allocate: Allocate | None, column: Any, **_: Any) -> Any:
    part, count = column[0], len(column)
    if column.count(part) != count or 0 in part.shape:
        raise Unusual
    storage = None
    if allocate and part.is_contiguous:
        storage = allocate(count * part.span * part.item_size)
    shape = (count, *part.shape) if part.is_contiguous else (count, part.span)
    batch = torch.empty(shape if storage is None else 0, dtype=part.dtype, device="cpu")
    if storage is not None:
        batch.set_(storage, 0, shape)
    rows.gather(part.number, bytes_of(batch).data, torch.get_num_threads())
    if part.is_contiguous:
        return batch
    samples = [row.as_strided(part.shape, part.strides) for row in batch.unbind()]
    return collate(samples, collate_fn_map=default_collate_fn_map)
