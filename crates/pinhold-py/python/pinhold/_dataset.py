"""A map-style dataset whose samples are kept in an arena."""

import copy as copying
import hashlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, Self
from urllib.parse import quote

import numpy as np

from ._arena import ABSENT, Arena
from ._job import Job
from ._values import Writer, unpickle
from ._watch import Fault, Load, Watch

NAMED_PREFIX = b"py1.dataset:"
MAX_NAME_LEN = 200
# This key, after a job's prefix, tells every worker of the job to stop using the cache.
STOP = b"stop"
# A full arena searches itself before it refuses. The next store waits this many times as long.
BACK_OFF = 20


class MapStyle(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


class CachedDataset:
    """Loads each sample of a map-style dataset once, for all processes that share the arena.

    When the arena is full, further samples are loaded each time.

    Args:
        name: The dataset's identity. Jobs that give one name share samples, and those stay in the
            arena, so change the name whenever the data or its decoding changes. Without a name,
            samples are shared only with this object's workers, and are removed when all have ended.
        transform: Runs on every sample after the cache. Random augmentation belongs here.
        copy: True gives private, writable samples. None gives shared, read-only arrays. False
            also shares tensors, and writing to such a tensor kills the process.
        check: Whether to load a few samples twice. A difference warns, and stops the caching.
    """

    __module__ = "pinhold"

    def __init__(
        self,
        dataset: MapStyle,
        arena: Arena,
        *,
        name: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        copy: bool | None = True,
        check: bool = True,
    ) -> None:
        _check_arguments(dataset, arena, transform)
        self.transform = transform
        self._dataset, self._arena, self._copy, self._check = dataset, arena, copy, check
        self._name, self._named = name, None if name is None else _prefix_of(name)
        self._job = Job(arena)
        is_empty = self._named is None or not arena._following(self._named, 0)
        self._local: _Local | None = self._start(trusts_hits=is_empty)

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def arena(self) -> Arena:
        return self._arena

    @property
    def name(self) -> str | None:
        return self._name

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        key = self._key(index)
        load = partial(self._dataset.__getitem__, index)
        sample = self._lookup(key, load)
        if sample is ABSENT:
            loaded, drew = self._load(load)
            sample = self._admit(key, loaded, load, drew)
        return sample if self.transform is None else self.transform(sample)

    def __getitems__(self, indexes: Sequence[Any]) -> Any:
        """What a DataLoader calls. Misses go to the dataset's own `__getitems__`, if it has one."""
        load_many = getattr(self._dataset, "__getitems__", None)
        if not load_many:
            return [self[index] for index in indexes]

        def load(index: Any) -> Any:
            batch = load_many([index])
            return batch[0] if isinstance(batch, list) and len(batch) == 1 else batch

        keys = [self._key(index) for index in indexes]
        loads = [partial(load, index) for index in indexes]
        samples = list(map(self._lookup, keys, loads))
        if missing := [at for at, sample in enumerate(samples) if sample is ABSENT]:
            batch, drew = self._load(partial(load_many, [indexes[at] for at in missing]))
            if not isinstance(batch, list) or len(batch) != len(missing):
                if self.transform is not None:
                    raise TypeError(f"cannot apply transform=: {Fault.BATCHES.value}")
                self._stop(Fault.BATCHES)
                return batch if len(missing) == len(indexes) else load_many(indexes)
            for at, loaded in zip(missing, batch, strict=True):
                samples[at] = self._admit(keys[at], loaded, loads[at], drew)
        return samples if self.transform is None else [self.transform(each) for each in samples]

    def clear(self) -> None:
        """Removes this dataset's samples from the arena, and resumes caching if it had stopped."""
        for prefix in filter(None, (self._named, self._job.prefix)):
            self._arena._remove_prefixed(prefix)
        self._local = self._start(trusts_hits=True)

    def _batch_keys(self, indexes: Sequence[Any]) -> list[bytes] | None:
        """Where these samples are stored, or None if they must go through `__getitem__`."""
        kind, local = type(self), self._here()
        if (
            self.transform is not None
            or kind.__getitem__ is not CachedDataset.__getitem__
            or kind.__getitems__ is not CachedDataset.__getitems__
            or set(map(type, indexes)) != {int}
            or (local.watch and local.watch.doubts_hits())
            or (first := self._key(0)) is None
        ):
            return None
        with suppress(MemoryError):
            if not self._is_stopped(local):
                pattern = first[:-1].replace(b"%", b"%%") + b"%d"
                return [pattern % index for index in indexes]
        return None

    def _count_hits(self, count: int) -> None:
        """Counts samples that were read under the keys from `_batch_keys`."""
        self._here().hits += count

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_local": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A deep copy is made to be changed, so it is a job of its own."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copying.deepcopy(self.__getstate__() | {"_job": None}, memo))
        twin._job = Job(self._arena)
        return twin

    def _start(self, trusts_hits: bool) -> "_Local":
        return _Local(Watch(self._dataset, trusts_hits) if self._check else None)

    def _here(self) -> "_Local":
        if self._local is None or self._local.process != os.getpid():
            self._local = self._start(trusts_hits=False)
        return self._local

    def _key(self, index: Any) -> bytes | None:
        prefix, label = self._named or self._job.prefix, _label(index)
        if prefix is None or label is None:
            return None
        try:
            return b"%b%d/%b" % (prefix, len(self), label)
        except (TypeError, NotImplementedError):  # A map-style dataset need not have a length.
            return b"%b-/%b" % (prefix, label)

    def _is_stopped(self, local: "_Local") -> bool:
        prefix = self._job.prefix
        return local.is_stopped or (prefix is not None and prefix + STOP in self._arena)

    def _lookup(self, key: bytes | None, load: Load) -> Any:
        local = self._here()
        try:
            if key is None or self._is_stopped(local):
                return ABSENT
            sample = self._arena.get(key, ABSENT, copy=self._copy)
        except MemoryError:  # The arena has no room for another reader or view.
            return ABSENT
        watch = local.watch
        if (
            sample is not ABSENT
            and watch
            and watch.doubts_hits()
            and not watch.is_fresh(sample, load)
        ):
            self._stop(Fault.STALE)
            return ABSENT
        return sample

    def _load(self, load: Load) -> tuple[Any, bool]:
        """Loads, and says whether that moved a stream of random numbers."""
        local = self._here()
        return local.watch.observe(load) if local.watch else (load(), False)

    def _admit(self, key: bytes | None, loaded: Any, load: Load, drew: bool) -> Any:
        """Caches a sample if that is allowed, and returns it just as a later hit will."""
        local, writer = self._here(), Writer()
        try:
            parts = writer.parts_of(loaded)
            sample = unpickle(parts, self._copy)
        except Exception as error:
            local.warn(f"a sample is not cached, because it cannot be pickled: {error!r}")
            return loaded
        if writer.needs_gradients:
            local.warn("a sample is not cached, because gradients could not flow back to it.")
            return loaded
        began = time.monotonic()
        if key is None or began < local.full_until:
            return sample
        with suppress(MemoryError):
            if self._is_stopped(local):
                return sample
        verdict = local.watch.judge_miss(parts, load, drew) if local.watch else True
        if isinstance(verdict, Fault):
            self._stop(verdict)
        elif verdict:
            began = time.monotonic()
            try:
                self._arena._add_pickled(key, parts)
            except (MemoryError, TimeoutError):
                now = time.monotonic()
                local.full_until = now + BACK_OFF * (now - began)
        return sample

    def _stop(self, fault: Fault) -> None:
        local = self._here()
        local.is_stopped, local.watch = True, None
        self._stop_workers()
        # Stale samples may be right for the job that stored them. Random ones are right for no job.
        if fault in (Fault.VARIES, Fault.DRAWS) and self._named:
            with suppress(MemoryError, TimeoutError):
                self._arena._remove_prefixed(self._named)
            self._stop_workers()  # There may have been no room before.
        local.warn(f"caching has stopped, because {fault.value}")

    def _stop_workers(self) -> None:
        with suppress(MemoryError, TimeoutError):
            if self._job.prefix:
                self._arena[self._job.prefix + STOP] = b""


class _Local:
    """What one process knows. A worker starts afresh."""

    def __init__(self, watch: Watch | None) -> None:
        self.process = os.getpid()
        self.watch = watch
        self.is_stopped = False
        self.full_until = 0.0
        self.hits = 0
        self.warned: set[str] = set()

    def warn(self, message: str) -> None:
        if (topic := message.partition(":")[0]) not in self.warned:
            self.warned.add(topic)
            warnings.warn(f"pinhold.CachedDataset: {message}", stacklevel=2)


def _check_arguments(dataset: object, arena: object, transform: object) -> None:
    loaders = sys.modules.get("torch.utils.data")
    is_stream = loaders is not None and isinstance(dataset, loaders.IterableDataset)
    if is_stream or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"cannot cache a {type(dataset).__name__}: give a map-style dataset.")
    if not isinstance(arena, Arena):
        raise TypeError(f"cannot cache in a {type(arena).__name__}: give a pinhold.Arena.")
    if transform is not None and not callable(transform):
        raise TypeError(f"cannot call transform=, which is a {type(transform).__name__}.")


def _prefix_of(name: object) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"cannot use a name of type {type(name).__name__}: give a str.")
    encoded = os.fsencode(name)
    if not 0 < len(encoded) <= MAX_NAME_LEN:
        raise ValueError(f"cannot use a name of {len(encoded)} bytes: give 1 to {MAX_NAME_LEN}.")
    return NAMED_PREFIX + quote(encoded, safe="").encode() + b"/"


def _label(index: Any) -> bytes | None:
    """An index as the end of a key. Slices, lists and masks have none, and are not cached."""
    if getattr(index, "ndim", None) == 0 and not isinstance(index, np.datetime64 | np.timedelta64):
        index = index.item()
    # What -1 means is the dataset's business, so it is cached apart from the last index.
    if type(index) is int:
        return b"%d" % index
    if type(index) in (str, bytes):
        return b"#" + hashlib.sha256(ascii(index).encode()).hexdigest().encode()
    return None
