"""Whether two samples are the same. Their pickles can differ even so, and `==` fails on most."""

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from . import _tensors

_ATOMS = (type(None), bool, int, str, bytes, bytearray, type, FunctionType, BuiltinFunctionType)


def same(first: object, second: object) -> bool:
    pending = [(first, second)]
    # The values are kept alive, so that no other object gets their ids.
    seen: dict[tuple[int, int], object] = {}
    while pending:
        a, b = pair = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        seen[id(a), id(b)] = pair
        if type(a) is not type(b):
            return False
        (own_a, inner_a), (own_b, inner_b) = _split(a), _split(b)
        if own_a != own_b or len(inner_a) != len(inner_b):
            return False
        pending.extend(zip(inner_a, inner_b, strict=True))
    return True


def _split(value: Any) -> tuple[object, list[Any]]:
    """What `==` can judge of a value, and the values inside it."""
    if isinstance(value, _ATOMS):
        return value, []
    if isinstance(value, float | complex):
        return repr(value), []
    if isinstance(value, set | frozenset):
        return len(value), sorted(value, key=repr)
    if type(value) in (list, tuple):
        return None, list(value)
    if type(value) is dict:
        return None, sorted(value.items(), key=lambda item: repr(item[0]))
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, np.ma.MaskedArray):
        return _split_array(np.asarray(value))
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.Tensor) and _tensors.is_ordinary(value):
            data, *layout = _tensors.take_apart(value.contiguous())
            return (bytes(data), layout[:2]), []
        if isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
            return None, [torch.empty(0, dtype=torch.uint8).set_(value.cpu().untyped())]
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:  # The value is pickled through `copyreg`, as compiled patterns are.
        return value, []
    if isinstance(recipe, str):
        return recipe, []
    return None, [list(step) if isinstance(step, Iterator) else step for step in recipe]


def _split_array(array: Any) -> tuple[object, list[Any]]:
    form = array.dtype, array.shape
    # Records and long doubles have padding, which may hold anything.
    if array.dtype.names:
        return form, [array[name] for name in array.dtype.names]
    if array.dtype.char in "gG":
        return form, [array.astype(complex)]
    if array.dtype.hasobject:
        return form, array.ravel().tolist()
    return (form, array.tobytes()), []
