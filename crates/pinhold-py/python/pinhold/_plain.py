"""A quick way to pickle and copy the usual small sample, for which a pickler is most of a miss.

It writes what `_values.Writer` would: a pickle that calls `Reader`, with parts beside it.
"""

import math
import pickle
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from ._tensors import ADDRESSES, Shape
from ._values import name_of

ATOMS = frozenset([type(None), bool, int, float, str, bytes])
NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefd")
TENSOR_TYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64"
TENSOR_ITEM_SIZES = {name: np.dtype(name).itemsize for name in TENSOR_TYPES.split()} | {
    "bfloat16": 2
}
# With more members than this, one call of the pickler is quicker.
MAX_MEMBERS = 32

START = pickle.PROTO + b"\5"
READER = pickle.GLOBAL + b"pinhold._values\nReader.%b\n"


class NotPlain(Exception):
    """The sample is left to `Writer`."""


def take_apart(sample: object) -> tuple[list[Any], Any]:
    """The parts of a sample, and a private copy of it. Some parts point into that copy.

    A plain sample is made of dicts, lists, tuples, atoms, and contiguous arrays and tensors of
    numbers. Only atoms may be in it twice.
    """
    code: list[bytes] = [START]
    parts: list[Any] = [b""]
    copy = _write(sample, code, parts, set())
    code.append(pickle.STOP)
    parts[0] = b"".join(code)
    return parts, copy


def _write(value: Any, code: list[bytes], parts: list[Any], seen: set[int]) -> Any:
    kind: Any = type(value)
    if kind in ATOMS:
        code.append(label_opcodes(value) if kind is int else opcodes(value))
        return value
    if kind in NUMPY_SCALARS:
        code.append(scalar_opcodes(kind, value.tobytes()))
        return value
    if id(value) in seen:
        raise NotPlain
    seen.add(id(value))
    if kind is np.ndarray and value.flags.c_contiguous:
        code.append(array_call(len(parts), value.dtype, value.shape))
        if not is_usual(value.dtype):
            raise NotPlain
        parts.append(copy := value.copy())
        return copy
    if kind is dict and len(value) <= MAX_MEMBERS:
        code.append(pickle.EMPTY_DICT + pickle.MARK)
        copy = {}
        for key, member in value.items():
            if type(key) not in (str, int):
                raise NotPlain
            code.append(label_opcodes(key))
            copy[key] = _write(member, code, parts, seen)
        code.append(pickle.SETITEMS)
        return copy
    if kind is tuple or kind is list:
        if len(value) > MAX_MEMBERS:
            if not ATOMS.issuperset(map(type, value)):
                raise NotPlain
            code.append(opcodes(value))
            return value[:]
        code.append(pickle.MARK)
        copy = kind([_write(member, code, parts, seen) for member in value])
        code.append(pickle.TUPLE if kind is tuple else pickle.LIST)
        return copy
    if (torch := sys.modules.get("torch")) and kind is torch.Tensor:
        return _write_tensor(torch, value, code, parts, seen)
    raise NotPlain


def _write_tensor(
    torch: Any, tensor: Any, code: list[bytes], parts: list[Any], seen: set[int]
) -> Any:
    if (
        not tensor.is_cpu
        or tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.requires_grad
        or tensor.is_neg()
        or tensor.__dict__
        or not tensor.is_contiguous()
        or (start := tensor.data_ptr()) in seen
    ):
        raise NotPlain
    seen.add(start)
    call, length = tensor_call(len(parts), tensor.dtype, tensor.shape, tensor.stride())
    code.append(call)
    # Not torch's copy, whose threads hang in a forked child if the parent has used them.
    copy = torch.empty_like(tensor)
    target = copy.data_ptr()
    part = ADDRESSES[target : target + length]
    part[:] = ADDRESSES[start : start + length]
    parts.append(part)
    return copy


def is_usual(dtype: np.dtype[Any]) -> bool:
    """Equal dtypes may differ in their metadata and their scalar type."""
    return dtype.isbuiltin == 1 and dtype.char not in "qQ"


def opcodes(value: object) -> bytes:
    """What pushes `value`. Protocol 3 has no frames, and one memo may overwrite another."""
    return pickle.dumps(value, 3)[2:-1]


label_opcodes = lru_cache(4096, typed=True)(opcodes)


@lru_cache(4096)
def scalar_opcodes(kind: type, data: bytes) -> bytes:
    return opcodes(np.frombuffer(data, kind)[0])


@lru_cache(1024)
def array_call(part: int, dtype: np.dtype[Any], shape: Shape) -> bytes:
    if dtype.kind not in "biuf" or not shape or 0 in shape:
        raise NotPlain
    name = name_of(np.dtype(dtype.str))
    return READER % b"array" + opcodes((part, name, shape, (*range(len(shape)),))) + pickle.REDUCE


@lru_cache(1024)
def tensor_call(part: int, dtype: object, shape: Shape, strides: Shape) -> tuple[bytes, int]:
    """The opcodes that make a contiguous tensor, and its length in bytes."""
    name = str(dtype).removeprefix("torch.")
    if name not in TENSOR_ITEM_SIZES or 0 in shape:
        raise NotPlain
    call = READER % b"tensor" + opcodes((part, name, (*shape,), strides, False)) + pickle.REDUCE
    return call, math.prod(shape) * TENSOR_ITEM_SIZES[name]
