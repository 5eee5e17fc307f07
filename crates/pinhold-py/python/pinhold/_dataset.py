"""A map-style dataset whose samples are kept in an arena."""

import copy as copying
import operator
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol, Self

from . import _cache, _names, _warm
from ._arena import Arena
from ._cache import Cache
from ._job import HITS, IS_STOPPED, MISSES, Job
from ._native import Board, census
from ._stamp import new_stamp
from ._torch_base import DatasetOnceLoaded, join_torch
from ._watch import Fault, Watch


class MapStyle(Protocol):
    def __getitem__(self, index: Any, /) -> Any: ...


class _NotForLoaders(partial[Any]):
    """A bound method that is false, which torch's loader takes for one that is not there."""

    def __bool__(self) -> bool:
        return False


class _WhereBatched:
    """Makes `__getitems__` false unless it does more than index the dataset for each sample.

    A loader that used it would pass by the `__getitem__` of a subclass, or of a wrapper that
    forwards attributes.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, cached: "CachedDataset | None", _: object = None) -> Callable[..., Any]:
        if cached is None:
            return self.method
        return (partial if cached._loads_batches() else _NotForLoaders)(self.method, cached)


class CachedDataset(DatasetOnceLoaded):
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

    # A dataset without a name has no stamp, and nor has one that the first release pickled.
    _stamp = b""
    _local: Cache | None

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
        self._name, self._named = name, None if name is None else _names.prefix_of(name)
        self._start_job()
        self._here().trust_own_samples()
        if self._named is None and self._job.prefix is None:
            self._here().name_others(b"")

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
        sample = self._here().sample(self._prefix(), index)
        return sample if self.transform is None else self.transform(sample)

    @_WhereBatched
    def __getitems__(self, indexes: Sequence[Any]) -> Any:
        """What a DataLoader calls. Misses go to the dataset's own `__getitems__`, if it has one."""
        if not self._loads_batches():
            return [self[index] for index in indexes]
        cache = self._here()
        samples, are_samples = cache.batch(self._prefix(), indexes)
        if not are_samples:
            if self.transform is not None:
                raise TypeError(f"cannot apply transform=: {Fault.BATCHES.value}")
            cache.stop(Fault.BATCHES)
        return samples if self.transform is None else [self.transform(each) for each in samples]

    def stats(self) -> dict[str, Any]:
        """The job's `hits`, `misses` and `hit_rate` over all its workers, the `samples` that are
        cached and their `bytes`, and whether a check has `stopped` the caching.

        It reads every key of the arena, so call it once an epoch and not once a batch.
        """
        board, prefix = self._job.board, self._prefix()
        hits, misses = board[HITS], board[MISSES]
        # With the last `/` left for the census to find, all samples are in the group without label.
        samples, size = (
            census(self._arena, prefix[:-1], True).get(b"", (0, 0)) if prefix else (0, 0)
        )
        return {
            "hits": hits,
            "misses": misses,
            "hit_rate": hits / max(hits + misses, 1),
            "samples": samples,
            "bytes": size,
            "stopped": bool(board[IS_STOPPED]),
        }

    def warm(
        self, *, workers: int = 0, indexes: Iterable[Any] | None = None, progress: bool = True
    ) -> None:
        """Loads the samples that are not cached yet. It warns and ends early if the arena fills.

        Args:
            workers: How many processes load them. With 0, this one does.
            indexes: Which samples, if not all. A sampler will do.
            progress: Whether to show a progress bar on the standard error.
        """
        if operator.index(workers) < 0:
            raise ValueError(f"cannot warm with {workers} workers: give 0 or more.")
        key_of = partial(_names.key_of, self._prefix())
        wanted = range(len(self._dataset)) if indexes is None else indexes  # type: ignore[arg-type]
        missing = [each for each in wanted if (key_of(each) or b"") not in self._arena]
        title = f"Caching {self._name or type(self._dataset).__name__}" if progress else None
        fill = _Filler(self)
        if missing and not _warm.warm(fill, missing, workers, title):
            why = "caching has stopped" if self._job.board[IS_STOPPED] else "the arena is full"
            warnings.warn(f"pinhold.CachedDataset: warm() ended early: {why}.", stacklevel=2)

    def clear(self) -> None:
        """Removes this dataset's samples from the arena, and resumes caching if it had stopped."""
        for prefix in filter(None, (self._named, self._job.prefix)):
            self._arena._remove_prefixed(prefix)
        self._job.reset()
        self._local = None
        self._here().trust_own_samples()

    def _for_batches(self, only_reads: bool) -> tuple[Cache, bytes] | None:
        """The cache and the start of its keys, or None if samples must go through `__getitem__`."""
        kind, prefix = type(self), self._prefix()
        is_changed = (
            self.transform is not None
            or kind.__getitem__ is not CachedDataset.__getitem__
            or kind.__getitems__ is not CachedDataset.__getitems__
        )
        if (is_changed and not only_reads) or self._job.board[IS_STOPPED] or prefix is None:
            return None
        return self._here(), prefix

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_local": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A deep copy is made to be changed, so it is a job of its own."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copying.deepcopy(self.__getstate__() | {"_job": None}, memo))
        twin._start_job()
        return twin

    def _start_job(self) -> None:
        self._job = Job(self._arena)
        self._stamp = new_stamp(self._dataset) if self._named else b""
        self._local = None

    def _here(self) -> Cache:
        cache = self._local
        if cache is None or cache.generation != _cache.generation:
            cache = self._local = self._new_cache(self._job.board)
        return cache

    def _new_cache(self, counts: Board) -> Cache:
        join_torch()
        dataset, job = self._dataset, self._job
        watch = Watch(dataset, job) if self._check else None
        return Cache(dataset, self._arena, job, self._named, self._stamp, self._copy, watch, counts)

    def _prefix(self) -> bytes | None:
        if (start := self._named or self._job.prefix) is None:
            return None
        try:
            return b"%b%d/" % (start, len(self))
        except (TypeError, NotImplementedError):  # A map-style dataset need not have a length.
            return start + b"-/"

    def _loads_batches(self) -> bool:
        kind = type(self)
        is_passed_by = (
            kind.__getitem__ is not CachedDataset.__getitem__
            and kind.__getitems__ is CachedDataset.__getitems__
        )
        return not is_passed_by and bool(getattr(self._dataset, "__getitems__", None))


class _Filler:
    """What `warm` runs in each process. Its loads do not count as the job's misses."""

    def __init__(self, cached: CachedDataset) -> None:
        self.cached = cached
        self.cache: Cache | None = None

    def __call__(self, indexes: list[Any]) -> bool:
        if self.cache is None:
            self.cache = self.cached._new_cache(Board())
        cache, prefix = self.cache, self.cached._prefix()
        if not cache.loads_batches():
            for index in indexes:
                cache.sample(prefix, index)
        elif not cache.batch(prefix, indexes)[1]:
            cache.stop(Fault.BATCHES)
        return not (prefix is None or cache.is_full or cache.job.board[IS_STOPPED])


def _check_arguments(dataset: object, arena: object, transform: object) -> None:
    loaders = sys.modules.get("torch.utils.data")
    is_stream = loaders is not None and isinstance(dataset, loaders.IterableDataset)
    if is_stream or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"cannot cache a {type(dataset).__name__}: give a map-style dataset.")
    if not isinstance(arena, Arena):
        raise TypeError(f"cannot cache in a {type(arena).__name__}: give a pinhold.Arena.")
    if transform is not None and not callable(transform):
        raise TypeError(f"cannot call transform=, which is a {type(transform).__name__}.")
