"""Values as parts: a pickle, and beside it the bytes of each array and tensor.

The encoding is stored, and docs/python.md describes it. Stored pickles name this module and the
members of `Reader`, so those keep their names and arguments for good.
"""

import copyreg
import io
import operator
import pickle
import struct
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _tensors
from ._tensors import Shape

# The native reader takes arrays with at most this many axes.
MAX_AXES = 8


def encode(value: object) -> tuple[bool, list[memoryview]]:
    """Says whether the value is one plain array, which needs no pickle, and gives its parts."""
    if (
        type(value) is np.ndarray
        and value.size
        and value.ndim <= MAX_AXES
        and (name := name_of(value.dtype))
    ):
        order, data = dense(value)
        axes = value.ndim
        description = struct.pack(f"<B{axes}B{axes}Q", axes, *order, *value.shape)
        return True, [memoryview(description + name.encode()), data]
    return False, Writer().parts_of(value)


def unpickle(parts: Sequence[memoryview], copy: bool | None) -> Any:
    unpickler = Unpickler(io.BytesIO(parts[0]))
    unpickler.reader = Reader(parts, copy)
    return unpickler.load()


def name_of(dtype: np.dtype[Any]) -> str | None:
    """A short name that says all about the dtype, if there is one."""
    is_foreign = dtype.isbuiltin == 2
    if is_foreign or not dtype.itemsize or dtype.metadata or dtype.kind not in "biufcmMSU":
        return None
    # "<i8" would turn `longlong` into `long`.
    return dtype.str[0] + dtype.char if dtype.char in "qQ" else dtype.str


def dense(array: NDArray[Any]) -> tuple[Shape, memoryview]:
    """The axes from the outermost in memory to the innermost, and the items in that order."""
    order = tuple(range(array.ndim))
    if not array.flags.c_contiguous:
        order = tuple(sorted(order, key=lambda axis: -abs(array.strides[axis])))
    items = np.ascontiguousarray(array.transpose(order)).reshape(-1)
    return order, items.view(np.uint8).data.toreadonly()


class Writer(pickle.Pickler):
    """Pickles one value."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=5)
        self.parts: list[memoryview] = []
        self.needs_gradients = False
        # The part of each tensor's memory so far, by its place. The parts keep that memory.
        self.tensors: dict[tuple[int, int, str], int] = {}

    def parts_of(self, value: object) -> list[memoryview]:
        self.dump(value)
        return [memoryview(self.file.getvalue()), *self.parts]

    def add(self, part: memoryview) -> int:
        self.parts.append(part)
        return len(self.parts)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self.reduce_array(value)
        # No package is imported here: a value of its types means that it is loaded.
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            self.needs_gradients |= value.requires_grad
            return self.reduce_tensor(value)
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
            return self.reduce_image(value)
        if (arrow := sys.modules.get("pyarrow")) and type(value) is arrow.Buffer and value.is_cpu:
            return arrow.py_buffer, (np.frombuffer(value, np.uint8),)
        return NotImplemented

    def reduce_array(self, array: NDArray[Any]) -> Any:
        kind = type(array)
        if kind is not np.ndarray:
            if not pickles_like(kind, np.ndarray):
                return NotImplemented
            # NumPy's own pickles lose attributes. Those of a memmap are about its file.
            attributes = {} if isinstance(array, np.memmap) else getattr(array, "__dict__", {})
            return Reader.array_subclass, (np.asarray(array), kind, attributes)
        if array.dtype.hasobject or not array.dtype.itemsize:
            return NotImplemented
        order, data = dense(array)
        dtype = name_of(array.dtype) or array.dtype
        return Reader.array, (self.add(data), dtype, array.shape, order)

    def reduce_tensor(self, tensor: Any) -> Any:
        kind, base = type(tensor), sys.modules["torch"].Tensor
        if not (pickles_like(kind, base) and _tensors.is_ordinary(tensor)):
            return NotImplemented
        if kind is not base or vars(tensor):
            plain = base.as_subclass(tensor, base).detach()
            return Reader.tensor_subclass, (plain, kind, tensor.requires_grad, vars(tensor))
        data, dtype, *layout = _tensors.take_apart(tensor)
        place = np.frombuffer(data, np.uint8).ctypes.data, data.nbytes, dtype
        if place not in self.tensors or not data.nbytes:
            self.tensors[place] = self.add(data)
        return Reader.tensor, (self.tensors[place], dtype, *layout, tensor.requires_grad)

    def reduce_image(self, image: Any) -> Any:
        """Pillow's own pickles lose a palette's transparency."""
        if image.mode != "P" or image.palette is None or image.palette.mode != "RGBA":
            return NotImplemented
        put_palette = partial(sys.modules["PIL.Image"].Image.putpalette, rawmode="RGBA")
        palette = bytes(image.getpalette("RGBA"))
        return operator.getitem, ([_AsUsual(image)], 0), palette, None, None, put_palette


class _AsUsual:
    """Pickles as an object would by itself, in the same pickle as what it shares objects with."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        make = copyreg._reconstructor  # type: ignore[attr-defined]
        return make, (type(self.value), object, None), self.value.__getstate__()


def pickles_like(kind: type, base: type) -> bool:
    """Whether a subclass leaves pickling to its base."""
    own = kind.__mro__[: kind.__mro__.index(base)]
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")
    return not any(vars(each).get(hook) for each in own for hook in hooks)


class Unpickler(pickle.Unpickler):
    """Finds the methods that a pickle names on a separate `Reader`.

    An unpickler remembers the methods that it finds. Its own would make a cycle that holds views.
    """

    reader: "Reader"

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__:
            return getattr(self.reader, name.removeprefix("Reader."))
        return super().find_class(module, name)


class Reader:
    """Rebuilds what `Writer` took apart. `copy` means the same as in `Arena.get`."""

    def __init__(self, parts: Sequence[memoryview], copy: bool | None) -> None:
        self.parts = parts
        self.copy = copy
        # The first tensor that was made of each part. Others of that part share its memory.
        self.tensors: dict[int, Any] = {}

    def array(self, part: int, dtype: Any, shape: Shape, order: Shape) -> NDArray[Any]:
        if np.dtype(dtype).hasobject:
            raise pickle.UnpicklingError("cannot read the value: it takes bytes for pointers.")
        stored = np.ndarray([shape[axis] for axis in order], dtype, self.parts[part])
        array = stored.copy() if self.copy else stored
        axes = sorted(range(len(order)), key=order.__getitem__)
        return array if axes == list(range(len(order))) else array.transpose(axes)

    def tensor(self, part: int, dtype: str, shape: Shape, strides: Shape, grad: bool) -> Any:
        if part in self.tensors:
            tensor = self.tensors[part].detach().as_strided_(shape, strides)
        else:
            make = _tensors.over if self.copy is False else _tensors.copy_of
            tensor = self.tensors[part] = make(self.parts[part], dtype, shape, strides)
        return tensor.requires_grad_(grad)

    @staticmethod
    def array_subclass(array: Any, kind: type, attributes: dict[str, Any]) -> Any:
        array = array.view(kind)
        getattr(array, "__dict__", {}).update(attributes)
        return array

    @staticmethod
    def tensor_subclass(plain: Any, kind: type, grad: bool, attributes: dict[str, Any]) -> Any:
        tensor = plain.as_subclass(kind)
        vars(tensor).update(attributes)
        tensor.requires_grad = grad
        return tensor

    @staticmethod
    def rgba_palette(pickled: bytes, palette: bytes) -> Any:
        """Only the first release wrote calls of this."""
        image = pickle.loads(pickled)
        image.putpalette(palette, "RGBA")
        return image
