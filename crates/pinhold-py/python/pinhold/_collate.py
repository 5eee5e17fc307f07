"""Collation that makes a worker's batches in an arena."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

# torch documents this table as the way to extend `default_collate`, and has no other name for it.
from torch.utils.data._utils.collate import default_collate_fn_map

from ._arena import Arena
from ._channel import Channel, Sender
from ._tensors import is_ordinary


class Collate:
    """A `collate_fn` for torch's own DataLoader, whose workers then send batches through `arena`.

    The batches equal those of `collate_fn`, which is torch's `default_collate` unless it is given.
    While the arena has no room, they go torch's way.
    """

    __module__ = "pinhold"

    def __init__(self, arena: Arena, collate_fn: Callable[[Any], Any] | None = None) -> None:
        if not isinstance(arena, Arena):
            kind = type(arena).__name__
            raise TypeError(f"cannot send batches through a {kind}: give a pinhold.Arena.")
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"cannot call collate_fn=, which is a {type(collate_fn).__name__}.")
        self.collate_fn = default_collate if collate_fn is None else collate_fn
        # No other process knows a channel that is made in a worker.
        self._channel = None if get_worker_info() else Channel(arena)

    def __call__(self, samples: Any) -> Any:
        if self._channel is None or not get_worker_info():
            return self.collate_fn(samples)
        return send(self._channel.sender(), partial(self.collate_fn, samples))


def is_torchs(function: object) -> bool:
    """Whether an entry of torch's table of collate functions is one that it came with."""
    return bool(getattr(function, "__module__", None) == default_collate.__module__)


def send(sender: Sender, make_batch: Callable[[], Any]) -> Any:
    """Sends a batch. Meanwhile `default_collate` stacks into the arena, whoever calls it."""
    usual = default_collate_fn_map[torch.Tensor]
    if is_torchs(usual):
        default_collate_fn_map[torch.Tensor] = partial(_stack, sender, usual)
    try:
        return sender.send(make_batch)
    finally:
        default_collate_fn_map[torch.Tensor] = usual


def _stack(sender: Sender, usual: Callable[..., Any], tensors: Any, **options: Any) -> Any:
    first = tensors[0]
    # Tensors that cannot be stacked are left to torch, which raises its own error.
    with suppress(Exception):
        if is_ordinary(first):
            storage = sender.storage(len(tensors) * first.numel() * first.element_size())
            if storage is not None:
                batch = first.new(storage).resize_(len(tensors), *first.shape)
                return torch.stack(tensors, out=batch)
    return usual(tensors, **options)
