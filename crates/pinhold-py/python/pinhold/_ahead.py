"""Reading a batch's samples from an arena's disk together, and ahead of the training step.

Workers are ahead of the step already. Without workers, a thread reads the next batch's samples.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils import data

from ._cache import Cache
from ._native import Prefetch
from ._request import cached_under, request_for

# These draw all their random numbers at the start of an epoch, so nothing can tell when they run.
EAGER_SAMPLERS = (
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class _Started(NamedTuple):
    """A batch's indexes, and the reading of its samples if that has begun."""

    indexes: Any
    reading: tuple[Cache, Prefetch] | None


def has_disk(dataset: Any) -> bool:
    cached = cached_under(dataset)
    return cached is not None and cached.arena.disk is not None


def read_together(dataset: Any, make: Callable[[Any], Any], batch: Any) -> Any:
    """Calls `make` with a batch's indexes, once the batch's cached samples are in memory."""
    indexes, reading = batch if type(batch) is _Started else _start(dataset, batch, False)
    if reading is None:
        return make(indexes)
    cache, prefetch = reading
    prefetch.wait()
    cache.fetched = prefetch
    try:
        return make(indexes)
    finally:
        cache.fetched = None


def _start(dataset: Any, indexes: Any, ahead: bool) -> _Started:
    if request := request_for(dataset, indexes, only_reads=True):
        cache = request.cache
        with suppress(ValueError):  # The arena is closed, which each lookup says itself.
            return _Started(indexes, (cache, Prefetch(cache.arena, request.keys.to_list(), ahead)))
    return _Started(indexes, None)


def may_run_ahead(batches: Any) -> bool:
    """Whether taking a batch early from this batch sampler changes no stream of random numbers."""
    if type(batches) is not data.BatchSampler:
        return False
    sampler: Any = batches.sampler
    if type(sampler) is data.RandomSampler:
        is_one_draw = not sampler.replacement and len(sampler) == len(sampler.data_source)
        return sampler.generator is None or is_one_draw
    return type(sampler) in EAGER_SAMPLERS


class Ahead:
    """Stands in for a batch sampler, and starts to read each batch before it gives the last one."""

    def __init__(self, batches: Any, dataset: Any) -> None:
        self.batches, self.dataset = batches, dataset

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        batches, waiting = iter(self.batches), []
        # A RandomSampler draws once more as it ends, so its last batch is not taken early.
        for _, indexes in zip(range(len(self) - 1), batches, strict=False):
            waiting.append(_start(self.dataset, indexes, True))
            if len(waiting) > 1:
                yield waiting.pop(0)
        yield from waiting
        yield from batches
