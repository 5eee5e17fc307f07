"""torch tensors to bytes and back. torch is imported only once there is a tensor."""

import ctypes
import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
# Gives an untyped storage of so many bytes, or None.
Allocate = Callable[[int], Any]

# The process's memory, by address. Slicing this is several times as quick as any way that torch has
# to reach a small tensor's bytes. Whoever slices it must keep the tensor.
ADDRESSES = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
# From this many bytes on a copy is left to NumPy, which releases the GIL.
LONG = 256 << 10


def is_ordinary(tensor: Any) -> bool:
    """Whether a tensor is just items in main memory. Others are left to torch's own pickling."""
    import torch

    return bool(
        tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def take_apart(tensor: Any) -> tuple[memoryview, str, Shape, Shape]:
    """A tensor's bytes, dtype, shape and strides. A slice leaves the rest of its storage out."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if span(tensor) > 2 * tensor.numel():
        tensor = tensor.clone()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return bytes_of(tensor).data.toreadonly(), dtype, tuple(tensor.shape), tensor.stride()


def copy_of(data: memoryview, dtype: str, shape: Shape, strides: Shape) -> Any:
    import torch

    tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
    # Not torch's copy, whose threads hang in a forked child if the parent has used them.
    if 0 < (size := _span_of(shape, strides) * tensor.element_size()) < LONG:
        start = tensor.data_ptr()
        ADDRESSES[start : start + size] = data
    else:
        np.copyto(bytes_of(tensor), np.frombuffer(data, np.uint8))
    return tensor


def new_batch(shape: Shape, dtype: Any, allocate: Allocate | None) -> tuple[Any, memoryview]:
    """A contiguous tensor, and its bytes, which do not keep it."""
    import torch

    size = math.prod(shape) * _item_size(dtype)
    storage = allocate(size) if allocate else None
    batch = torch.empty(shape if storage is None else 0, dtype=dtype, device="cpu")
    if storage is not None:
        batch.set_(storage, 0, shape)
    start = batch.data_ptr()
    return batch, ADDRESSES[start : start + size]


@lru_cache
def _item_size(dtype: Any) -> int:
    import torch

    return int(torch.empty(0, dtype=dtype, device="cpu").element_size())


def over(data: memoryview, dtype: str, shape: Shape, strides: Shape) -> Any:
    import torch

    if not data.nbytes:
        return copy_of(data, dtype, shape, strides)
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).as_strided(shape, strides)


def span(tensor: Any) -> int:
    """How many items lie from a tensor's first to its last."""
    return _span_of(tensor.shape, tensor.stride())


@lru_cache(1024)
def _span_of(shape: Shape, strides: Shape) -> int:
    steps = zip(shape, strides, strict=True)
    return 0 if 0 in shape else 1 + sum((extent - 1) * stride for extent, stride in steps)


def bytes_of(tensor: Any) -> NDArray[np.uint8]:
    """A tensor's memory. `Tensor.numpy` would do, but makes the storage unresizable for good."""
    return np.asarray(_Memory(tensor)) if tensor.numel() else np.empty(0, np.uint8)


class _Memory:
    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (span(tensor) * tensor.element_size(),),
            "data": (tensor.data_ptr(), False),
        }
