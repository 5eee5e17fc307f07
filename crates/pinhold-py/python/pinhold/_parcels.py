"""A batch as a pickle, and beside it the storage of each tensor in it.

Only storages are taken out. torch's own reducers pickle the tensors over them, so dtypes, strides,
subclasses and views of one storage arrive just as they do from torch's workers.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from ._tensors import is_ordinary, span

# A tensor is a slice if its storage is this many times as large, and at least `LARGE` bytes.
SLICE = 4
LARGE = 1 << 16


class Packer(ForkingPickler):
    """Pickles one batch. `take` makes a piece of a storage, or gives None to leave it to torch."""

    def __init__(self, take: Callable[[Any], Any]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.take = take
        self.pieces: list[Any] = []
        # Each storage's number among the pieces, or None if it is left to torch.
        self.numbers: dict[tuple[int, int], int | None] = {}

    def pack(self, batch: object) -> tuple[bytes, list[Any]]:
        self.dump(batch)
        return self.file.getvalue(), self.pieces

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.UntypedStorage:
            return self.reduce_storage(value)
        if isinstance(value, torch.Tensor) and _is_slice(value):
            return self.reduce_slice(value)
        return NotImplemented

    def reduce_storage(self, storage: Any) -> Any:
        # Whoever shared a storage may count on its staying shared, and torch copies none of it.
        if storage.device.type != "cpu" or storage.is_shared():
            return NotImplemented
        if (place := place_of(storage)) not in self.numbers:
            piece = self.take(storage)
            self.numbers[place] = None if piece is None else len(self.pieces)
            self.pieces += [] if piece is None else [piece]
        number = self.numbers[place]
        return NotImplemented if number is None else (_piece, (number,))

    def reduce_slice(self, tensor: Any) -> Any:
        """A slice's storage may be a whole dataset, which must not be copied for each batch."""
        is_plain = type(tensor) is torch.Tensor and not tensor.requires_grad
        if is_plain and (items := span(tensor)) <= SLICE * tensor.numel():
            own = tensor.as_strided((items,), (1,)).clone()
            return torch.as_strided, (own, tuple(tensor.shape), tensor.stride())
        self.numbers.setdefault(place_of(tensor.untyped_storage()), None)
        return NotImplemented


def place_of(storage: Any) -> tuple[int, int]:
    """What identifies a storage while it lives. Before torch 2.1 its Python object does not."""
    return storage.data_ptr(), storage.nbytes()


def _is_slice(tensor: Any) -> bool:
    if not is_ordinary(tensor):
        return False
    whole = tensor.untyped_storage().nbytes()
    return bool(whole >= LARGE and whole > SLICE * span(tensor) * tensor.element_size())


def _piece(number: int) -> Any:
    """Names a piece in a pickle. `unpack` never calls it."""
    raise pickle.UnpicklingError("cannot unpickle a batch without its storages.")


class _Unpacker(pickle.Unpickler):
    storages: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__:
            return self.storages.__getitem__
        return super().find_class(module, name)


def unpack(pickled: bytes, storages: Sequence[Any]) -> Any:
    unpacker = _Unpacker(io.BytesIO(pickled))
    unpacker.storages = storages
    return unpacker.load()
