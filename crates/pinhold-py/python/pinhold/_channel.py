"""The way of a batch from a worker, through an arena, to the process that started the worker.

Each large storage is a lease, of which only the handle crosses torch's queue. The worker keeps its
own lease until the receiver has joined it, so a batch that never arrives is freed with its worker.
"""

import ctypes
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.util import Finalize
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch

from ._arena import ABSENT, Arena
from ._native import Lease, Lessor
from ._parcels import Packer, place_of, unpack

# A storage of up to this many bytes is quicker to send inside the pickle.
INLINE = 16 << 10
# A small tensor that is kept, such as the labels, must not keep a piece of the arena. So the
# receiver copies a storage of up to `SMALL` bytes, or of less than `1 / MINOR` of its batch.
SMALL = 256 << 10
MINOR = 8
# A worker's own arena grows by this factor, up to `MAX_GROWTH` times what its batches should need.
GROWTH = 1.5
MAX_GROWTH = 4
# An arena's metadata, and the rounding of its blocks, take less than this share and these bytes.
OVERHEAD = 1.03
FIXED_OVERHEAD = 1 << 20

# A storage's bytes, or the id of its arena and the handle of its lease.
Piece = bytes | tuple[int, bytes]

_CHANNELS: "WeakValueDictionary[bytes, Channel]" = WeakValueDictionary()


class Channel:
    """The receiver makes a channel and keeps it. Each worker gets a copy, and sends through that.

    Without an `arena`, each worker makes its own, with room for `slots` batches.
    """

    def __init__(self, arena: Arena | None, slots: int = 0, token: bytes | None = None) -> None:
        self._arena, self._slots, self._token = arena, slots, token or uuid.uuid4().bytes
        self._given = {} if arena is None else {arena._id: Lessor(arena)}
        # For each worker, the arenas that its latest batch was in.
        self._made: dict[int, dict[int, Lessor]] = {}
        self._sender: Sender | None = None
        _CHANNELS[self._token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _channel, (self._arena, self._slots, self._token)

    def sender(self) -> "Sender":
        if self._sender is None or self._sender.process != os.getpid():
            spaces = (_Space(identity, lessor, None) for identity, lessor in self._given.items())
            self._sender = Sender(self._token, next(spaces, None), self._slots)
        return self._sender

    def lessors(self) -> list[Lessor]:
        """The arenas that the receiver's latest batches came through."""
        groups = (self._given, *self._made.values())
        return [lessor for group in groups for lessor in group.values()]

    def storages(self, worker: int, arenas: dict[int, Any], pieces: list[Piece]) -> list[Any]:
        lessors = self._given
        if arenas and not lessors:
            known = self._made.get(worker, {})
            lessors = {each: known.get(each) or Lessor(arena) for each, arena in arenas.items()}
            self._made[worker] = lessors
        is_crowded = any(2 * each.leased >= each.size for each in lessors.values())
        joined = [
            each if isinstance(each, bytes) else lessors[each[0]].join(each[1]) for each in pieces
        ]
        # A caller who keeps many batches gets copies, so that the workers do not run out of room.
        # So does one who has pinned the arena, since torch would not keep a batch during its copy.
        is_pinned = self._arena is not None and self._arena._pin is not None
        total = sum(map(len, joined))
        copy_up_to = total if is_crowded or is_pinned else max(SMALL, total // MINOR)
        return [_copy_of(each) if len(each) <= copy_up_to else _over(each) for each in joined]


def _channel(arena: Arena | None, slots: int, token: bytes) -> Channel:
    return _CHANNELS.get(token) or Channel(arena, slots, token)


def _receive(
    token: bytes, worker: int, arenas: dict[int, Any], pieces: list[Piece], pickled: bytes
) -> Any:
    return unpack(pickled, _CHANNELS[token].storages(worker, arenas, pieces))


def _over(lease: Any) -> Any:
    return torch.frombuffer(lease, dtype=torch.uint8).untyped_storage()


def _copy_of(piece: bytes | Lease) -> Any:
    storage = torch.UntypedStorage(len(piece))
    source = piece if isinstance(piece, bytes) else _over(piece).data_ptr()
    ctypes.memmove(storage.data_ptr(), source, len(piece))
    return storage


class Parcel:
    """A batch on its way out of a worker. Unpickled, it is the batch again."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, self._arguments

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(
            "cannot use the result of pinhold.Collate in a worker: it is packed for sending. Put "
            "your function inside it, as in pinhold.Collate(arena, collate_fn=yours)."
        )


@dataclass
class _Space:
    """An arena that a worker sends through."""

    identity: int
    lessor: Lessor
    # The arena goes with each parcel until the receiver is seen to have it.
    unannounced: Arena | None


class Sender:
    """A worker's end of a channel."""

    def __init__(self, token: bytes, space: _Space | None, slots: int) -> None:
        self.process = os.getpid()
        self._token, self._space, self._slots = token, space, slots
        # The leases of the batch that is being made, by their storages' places.
        self._leases: dict[tuple[int, int], tuple[_Space, Lease]] = {}
        self._sent: list[tuple[_Space, Lease]] = []
        self._batch_bytes = self._most_batch_bytes = 0
        # A worker ends without destructors. This runs after its queue has been flushed, at -5.
        Finalize(self, self._sent.clear, exitpriority=-10)

    def send(self, make_batch: Callable[[], Any]) -> Any:
        """The batch as a `Parcel`, unless it is `ABSENT`. It may get storages from `storage`."""
        self._forget_received()
        used: list[tuple[_Space, Lease]] = []
        try:
            if (batch := make_batch()) is ABSENT:
                return ABSENT
            pickled, pieces = Packer(lambda storage: self._piece(storage, used)).pack(batch)
        finally:
            self._leases, self._batch_bytes = {}, 0
        self._sent += used
        arenas = {space.identity: space.unannounced for space, _ in used}
        return Parcel(self._token, self.process, arenas, pieces, pickled)

    def storage(self, size: int) -> Any:
        """A storage that can be sent as it is, or None if the arena has no room."""
        if size <= INLINE:
            return torch.UntypedStorage(size)
        self._batch_bytes += size
        self._most_batch_bytes = max(self._most_batch_bytes, self._batch_bytes)
        leased = self._lease(size) or (self._grow() and self._lease(size))
        if not leased:
            return None
        storage = _over(leased[1])
        self._leases[place_of(storage)] = leased
        return storage

    def _piece(self, storage: Any, used: list[tuple[_Space, Lease]]) -> Piece | None:
        start, size = place = place_of(storage)
        if size <= INLINE:
            return ctypes.string_at(start, size)
        if place not in self._leases:
            if (copy := self.storage(size)) is None:
                return None
            ctypes.memmove(copy.data_ptr(), start, size)
            place = place_of(copy)
        space, lease = self._leases[place]
        used.append((space, lease))
        return space.identity, lease.handle

    def _forget_received(self) -> None:
        """Parcels arrive in order, so one that was lost, as to Ctrl-C, goes with the next."""
        done = 0
        for count, (space, lease) in enumerate(self._sent, 1):
            if lease.is_received:
                done, space.unannounced = count, None
        del self._sent[:done]

    def _lease(self, size: int) -> tuple[_Space, Lease] | None:
        with suppress(MemoryError, TimeoutError):
            return (self._space, self._space.lessor.alloc(size)) if self._space else None
        return None

    def _grow(self) -> bool:
        """Moves to a larger arena of this worker's own. The old one ends with its last batch."""
        needed = OVERHEAD * self._slots * self._most_batch_bytes + FIXED_OVERHEAD
        size = max(needed, GROWTH * self._space.lessor.size if self._space else 0)
        if self._slots and size <= MAX_GROWTH * needed:
            with suppress(MemoryError, OSError):
                arena = Arena(size=int(size))
                self._space = _Space(arena._id, Lessor(arena), arena)
                return True
        return False
