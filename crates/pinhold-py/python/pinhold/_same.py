"""Whether two samples are the same. Their pickles can differ even so, and `==` fails on most.

Numbers that differ only as rounding makes them are the same. A sum rounds differently on another
count of threads, or in a batch of another size.
"""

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
        return _split_array(np.asarray(value))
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
            return _split_tensor(torch, value)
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
    if array.dtype.kind in "fc":
        return (form, _Rounded(array, float(np.finfo(array.dtype).eps))), []
    return (form, array.tobytes()), []


def _split_tensor(torch: Any, tensor: Any) -> tuple[object, list[Any]]:
    data, dtype, shape, _ = _tensors.take_apart(tensor.contiguous())
    if dtype == "bfloat16":
        widened = np.frombuffer(data, np.uint16).astype(np.uint32) << 16
        return (dtype, shape, _Rounded(widened.view(np.float32), torch.finfo(tensor.dtype).eps)), []
    if dtype in ("float16", "float32", "float64", "complex64", "complex128"):
        return shape, [np.frombuffer(data, dtype)]
    return (bytes(data), dtype, shape), []


class _Rounded:
    """Floating-point items, which are equal to those that agree in two thirds of their digits."""

    def __init__(self, items: Any, epsilon: float) -> None:
        self.items, self.epsilon = items.ravel(), epsilon

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _Rounded):
            return False
        ours, theirs = self.items, other.items
        differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
        if not differs.any():
            return True
        with np.errstate(all="ignore"):
            # An item near zero has the error of the larger ones that it was made from.
            sizes = abs(ours[np.isfinite(ours) & (ours != 0)])
            typical = np.median(sizes[:: len(sizes) // 10_000 + 1]) if len(sizes) else 0
            if _are_whole(ours) and _are_whole(theirs):
                return False
            ours, theirs, epsilon = ours[differs], theirs[differs], self.epsilon
            if _were_singles(ours) and _were_singles(theirs):
                epsilon = max(epsilon, float(np.finfo(np.float32).eps))
            tolerance = epsilon ** (2 / 3)
            return bool(np.allclose(theirs, ours, tolerance, tolerance * float(typical)))


def _are_whole(items: Any) -> bool:
    """Whole numbers are counts or labels, which no rounding changes."""
    return bool((items.real == np.floor(items.real)).all())


def _were_singles(items: Any) -> bool:
    """`item()` and `double()` widen a number, and leave it the error that it had."""
    return bool((items.real == items.real.astype(np.float32)).all())
