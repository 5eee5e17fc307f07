"""torch tensors to bytes and back. torch is imported only once there is a tensor."""

import ctypes
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

# The process's memory, by address. Slicing this is several times as quick as any way that torch has
# to reach a small tensor's bytes. Whoever slices it must keep the tensor.
ADDRESSES = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")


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
    np.copyto(bytes_of(tensor), np.frombuffer(data, np.uint8))
    return tensor


def over(data: memoryview, dtype: str, shape: Shape, strides: Shape) -> Any:
    import torch

    if not data.nbytes:
        return copy_of(data, dtype, shape, strides)
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).as_strided(shape, strides)


def span(tensor: Any) -> int:
    """How many items lie from a tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((extent - 1) * stride for extent, stride in steps) if tensor.numel() else 0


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
