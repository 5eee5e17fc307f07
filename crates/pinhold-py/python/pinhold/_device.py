"""The loader's `device=`: batches that are copied to a GPU from where the workers wrote them.

torch keeps only its own pinned memory alive during a copy. So a tensor that the caller can reach
must never lie in memory that pinhold has pinned: the caller might start a copy, and drop it. Each
arena is therefore pinned through a second mapping, which only the copies here use, and those have
ended before their batch is given out or let go.
"""

import copy
import mmap
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch

from ._channel import Channel
from ._native import Lessor, Pin
from ._tensors import is_ordinary


def each_tensor(batch: Any, move: Callable[[Any], Any]) -> Any:
    """The batch with `move` applied to whatever has a method `to`, in containers of its types."""
    if callable(getattr(type(batch), "to", None)):
        return move(batch)
    if isinstance(batch, Mapping):
        items = {key: each_tensor(each, move) for key, each in batch.items()}
        if not isinstance(batch, MutableMapping):
            return items
        twin = copy.copy(batch)
        for key, each in items.items():
            twin[key] = each
        return twin
    if isinstance(batch, list):
        twin_list = copy.copy(batch)
        twin_list[:] = [each_tensor(each, move) for each in batch]
        return twin_list
    if isinstance(batch, tuple):
        moved = [each_tensor(each, move) for each in batch]
        return type(batch)(*moved) if hasattr(batch, "_fields") else type(batch)(moved)
    return batch


class _Pinned(NamedTuple):
    """An arena's second mapping."""

    mapping: mmap.mmap
    pin: Pin


@cache
def _stream_on(gpu: int) -> Any:
    """All epochs and loaders share it, since torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(torch.device("cuda", gpu))


class Uploader:
    """Copies batches to a GPU on a stream of its own, so that no copy waits for the last step."""

    def __init__(self, device: torch.device, channel: Channel | None) -> None:
        # Without a GPU, this raises what `to` would.
        torch.cuda.init()
        gpu = torch.cuda.current_device() if device.index is None else device.index
        self._stream = _stream_on(gpu)
        self._device, self._channel = self._stream.device, channel
        self._pinned: dict[Lessor, _Pinned | None] = {}
        self._can_pin = True

    def __call__(self, batch: Any) -> Any:
        lessors = self._channel.lessors() if self._channel else []
        self._pinned = {each: self._pinned.get(each) for each in lessors}
        # These keep their blocks. `batch` may not: a copy of a mapping can share its items.
        sources: list[Any] = []
        # Otherwise, leaving our stream makes a context on the current GPU, which may be unused.
        with torch.cuda.device(self._device):
            try:
                return each_tensor(batch, partial(self._move, sources))
            finally:
                self._stream.synchronize()

    def _move(self, sources: list[Any], value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and is_ordinary(value)
        if not is_plain or value.requires_grad or value.is_conj() or value.is_neg():
            return value.to(self._device)
        sources.append(value.untyped_storage())
        source = self._in_pinned_mapping(value)
        with torch.cuda.stream(self._stream):
            moved = source.to(self._device, non_blocking=True)
        # Otherwise the next batch could get this memory while the step still reads it.
        moved.record_stream(torch.cuda.current_stream(self._device))
        return moved

    def _in_pinned_mapping(self, tensor: Any) -> Any:
        """The same items at their pinned address, or the tensor itself if they have none."""
        storage = tensor.untyped_storage()
        for lessor in self._pinned:
            offset = lessor.offset_of(storage.data_ptr())
            if offset is not None and storage.nbytes() and (pinned := self._pin(lessor)):
                place = {"count": storage.nbytes(), "offset": offset}
                same = torch.frombuffer(pinned.mapping, dtype=torch.uint8, **place)
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                return tensor.new_empty(0).set_(same.untyped_storage(), *layout)
        return tensor

    def _pin(self, lessor: Lessor) -> _Pinned | None:
        if self._can_pin and not self._pinned[lessor]:
            try:
                mapping = mmap.mmap(lessor.fileno(), lessor.size)
                self._pinned[lessor] = _Pinned(mapping, Pin.of_mapping(mapping, self._device.index))
            except (OSError, MemoryError) as error:
                self._can_pin = False
                message = f"pinhold.DataLoader copies batches from unpinned memory: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._pinned[lessor]


class OnDevice:
    """torch's iterator, whose batches are moved to a device."""

    def __init__(self, batches: Any, move: Callable[[Any], Any]) -> None:
        self._batches, self._move = batches, move

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._move(next(self._batches))

    def __len__(self) -> int:
        return len(self._batches)

    def _reset(self, *arguments: Any, **options: Any) -> None:
        """torch starts each further epoch of persistent workers with this."""
        self._batches._reset(*arguments, **options)


def mover(device: torch.device, channel: Channel | None) -> Callable[[Any], Any]:
    """What moves a whole batch to `device`."""
    if device.type == "cuda":
        return Uploader(device, channel)
    return lambda batch: each_tensor(batch, lambda each: each.to(device))
