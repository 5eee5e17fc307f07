"""An arena as a mapping."""

import os
import re
import sys
import warnings
from collections.abc import ItemsView, Iterable, Iterator, MutableMapping, ValuesView
from contextlib import suppress
from multiprocessing.reduction import DupFd, ForkingPickler
from pathlib import Path
from typing import Any, Literal, Self

from . import _descriptors, _names
from ._native import Pin, Store

Key = str | bytes | int

ABSENT = object()


class Arena(Store, MutableMapping[Key, Any]):
    """Memory that processes share, as a mapping with str, bytes or int keys.

    `Arena(name, size=...)` opens or creates an arena, and `Arena(name)` only opens. An arena
    without a name is shared with child processes, and vanishes with the last of them.

    Values are unpickled, so share an arena only with processes that you trust.

    `folder`, `owner` and `lock_timeout` belong to this opening. The other options count only where
    the arena is created, but a size and a disk must match.

    Args:
        size: Bytes, or text such as "8GiB". All of it is reserved at once.
        disk: A folder that keeps every value, of which memory is then a cache. A new arena starts
            with what an earlier one has flushed there.
        disk_size: The most that the folder's files may take.
        when_full: "refuse" raises MemoryError. "evict" drops what was used least recently. With a
            disk, it applies to that.
        temporary: Whether the name is removed when the last process closes the arena.
        folder: Where the arena's file is. The default is PINHOLD_DIR, or else /dev/shm.
        mode: The permissions of the arena's file.
        owner: The uid of another user whose arena may be opened.
        claim_timeout: For how many seconds an exported block waits to be claimed.
        lock_timeout: For how many seconds to wait for a lock that a stopped process holds.
        max_clients: How many processes may have the arena open at once.
        max_views: How many values those processes may be reading at once.
    """

    __module__ = "pinhold"

    # A mapping's own equality would read and compare every value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    _lock_timeout: float
    # The pin, and the process that it counts in.
    _pin: tuple[Pin, int] | None = None

    def __new__(
        cls,
        name: str | None = None,
        *,
        size: int | str | None = None,
        when_full: Literal["refuse", "evict"] = "refuse",
        temporary: bool = False,
        folder: str | os.PathLike[str] | None = None,
        mode: int = 0o600,
        owner: int | None = None,
        claim_timeout: float = 300,
        lock_timeout: float = 10,
        max_clients: int | None = None,
        max_views: int | None = None,
        disk: str | os.PathLike[str] | None = None,
        disk_size: int | str | None = None,
    ) -> Self:
        return cls._open(
            name,
            size=size,
            when_full=when_full,
            temporary=temporary,
            folder=folder,
            mode=mode,
            owner=owner,
            claim_timeout=claim_timeout,
            lock_timeout=lock_timeout,
            max_clients=max_clients,
            max_views=max_views,
            disk=disk,
            disk_size=disk_size,
        )

    @classmethod
    def _open(cls, name: str | None, **options: Any) -> Self:
        arena = super().__new__(cls, name, **options)
        arena._lock_timeout = options["lock_timeout"]
        return arena

    def get_many(
        self, keys: Iterable[Key], /, default: Any = None, *, copy: bool | None = None
    ) -> list[Any]:
        """What `get` gives for each key, in order. It is faster than single gets."""
        if isinstance(keys, str | bytes):
            raise TypeError("cannot take one key for many: give a list of keys, or use get.")
        return self._get_many(tuple(keys), default, copy)

    def pop(self, key: Key, default: Any = ABSENT) -> Any:
        """Removes a key and returns its value. Of processes that race for it, one gets it."""
        try:
            value = self[key]
            del self[key]
        except KeyError:
            if default is ABSENT:
                raise
            return default
        return value

    def popitem(self) -> tuple[Key, Any]:
        """Removes some key, and returns it with its value."""
        for key in self:
            with suppress(KeyError):
                return key, self.pop(key)
        raise KeyError("cannot pop an item: the arena is empty.")

    def setdefault(self, key: Key, default: Any = None) -> Any:
        """Stores `default` unless the key has a value. Processes that race all get one value."""
        while (value := self.get(key, ABSENT)) is ABSENT:
            self._add(key, default)
        return value

    def items(self) -> ItemsView[Key, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def datasets(self) -> dict[str, dict[str, int]]:
        """The `samples` and `bytes` that `CachedDataset`s have stored under each name."""
        found = _names.datasets(self, weighs=True).items()
        return {name: {"samples": samples, "bytes": size} for name, (samples, size) in found}

    def drop_dataset(self, name: str) -> int:
        """Removes the samples that `CachedDataset`s have stored under a name, and counts them."""
        if removed := self._remove_prefixed(_names.prefix_of(name)):
            return removed
        raise KeyError(f"cannot drop {name!r}: the arena has no such dataset. See datasets().")

    def pin(self, device: object) -> None:
        """Pins the arena for CUDA in this process, until it is closed.

        Every GPU then copies blocks and values directly. torch does not keep such memory alive
        during a `non_blocking` copy, so keep the block or the array until the copy has ended.

        Args:
            device: A GPU that the program uses anyway: 1, "cuda:1" or a `torch.device`.
        """
        gpu = _ordinal_of(device)
        if self._pin is not None and self._pin[1] == os.getpid():
            return
        pin = Pin.of_arena(self, gpu)
        self._pin = pin, os.getpid()
        if pin.shortfall:
            message = f"the arena's blocks are pinned, but its values are not: {pin.shortfall}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def close(self, /) -> None:
        """Leaves the arena. Arrays and blocks that came from it stay valid."""
        _descriptors.let_go(self)
        self._pin = None
        super().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"pinhold.Arena({self.name!r}, size={self.size})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        descriptor = self._fileno()
        if not _has_name(self):
            return _adopt, (_descriptors.keep(self), self._lock_timeout)
        owner = os.fstat(descriptor).st_uid
        return _reopen, (self.name, self.folder, owner, self._id, self._lock_timeout)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ForkingPickler.register(cls, _reduce_for_one_process)


def _ordinal_of(device: object) -> int:
    if number := re.fullmatch(r"(?:cuda:)?([0-9]{1,9})", str(device)):
        return int(number[1])
    if str(device) == "cuda" and "torch" in sys.modules:
        return int(sys.modules["torch"].cuda.current_device())
    raise ValueError(f"cannot pin the arena for {device!r}: name a GPU, such as 0 or 'cuda:0'.")


def _has_name(arena: Arena) -> bool:
    return arena.name is not None and os.fstat(arena._fileno()).st_nlink > 0


def _reduce_for_one_process(arena: Arena) -> Any:
    """What multiprocessing pickles is loaded once, so it can hand a descriptor over."""
    if type(arena).__reduce__ is not Arena.__reduce__:
        return arena.__reduce__()
    if not _has_name(arena):
        return _adopt, (DupFd(arena._fileno()), arena._lock_timeout)
    return _reopen_or_adopt, (arena.__reduce__()[1], _descriptors.lend(arena._fileno()))


ForkingPickler.register(Arena, _reduce_for_one_process)


def _adopt(passed: Any, lock_timeout: float) -> Arena:
    descriptor = passed.detach()
    try:
        return Arena._open(None, fd=descriptor, lock_timeout=lock_timeout)
    finally:
        os.close(descriptor)


def _reopen(name: str, folder: Path, owner: int, identity: int, lock_timeout: float) -> Arena:
    arena = Arena(name, folder=folder, owner=owner, lock_timeout=lock_timeout)
    if arena._id != identity:
        raise FileNotFoundError(
            f"cannot unpickle the arena {name!r}: it was removed, and another has its name now."
        )
    return arena


def _reopen_or_adopt(arguments: tuple[Any, ...], lent: _descriptors.Lent) -> Arena:
    """The name may be removed while a worker is starting."""
    try:
        return _reopen(*arguments)
    except FileNotFoundError:
        return _adopt(lent, lock_timeout=arguments[-1])


def _present_items(arena: Arena) -> Iterator[tuple[Key, Any]]:
    """Yields the items, and skips keys that another process removes meanwhile."""
    for key in arena:
        if (value := arena.get(key, ABSENT)) is not ABSENT:
            yield key, value


class _Items(ItemsView[Key, Any]):
    _mapping: Arena

    def __iter__(self) -> Iterator[tuple[Key, Any]]:
        return _present_items(self._mapping)


class _Values(ValuesView[Any]):
    _mapping: Arena

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in _present_items(self._mapping))
