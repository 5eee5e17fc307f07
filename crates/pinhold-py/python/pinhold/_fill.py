"""Caching a batch's misses together, where to check and store each alone would cost the most.

The streams of random numbers are watched once for all loads, and the samples are stored from the
rows of the collated batch. After a batch for which that does not do, the job caches singly.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress
from operator import not_
from typing import Any

from torch.utils.data import default_collate

from . import _columns
from ._arena import ABSENT
from ._cache import UNAVAILABLE
from ._job import FILLS_SINGLY, IS_STOPPED
from ._native import add_rows
from ._request import Request
from ._tensors import Allocate


def load_misses(request: Request, allocate: Allocate) -> Callable[[], Any] | None:
    """Loads a batch's samples, and returns what collates and stores them.

    Gives None if the samples must go through `__getitem__`.
    """
    cache, prefix, keys, numbers, indexes = request
    if not cache.is_simple or cache.job.board[FILLS_SINGLY] or len(set(numbers)) < len(numbers):
        return None
    try:
        are_hits = keys.are_in(cache.arena)
    except UNAVAILABLE:
        return None
    if all(are_hits):
        return None
    wanted = list(compress(indexes, map(not_, are_hits))) if any(are_hits) else indexes
    hits = [cache.sample(prefix, index) for index in compress(indexes, are_hits)]
    load_many = (
        cache.dataset.__getitems__ if cache.loads_batches() else partial(_each, cache.dataset)
    )
    loaded, drew = cache.load(load_many, wanted, len(wanted))
    if not isinstance(loaded, list) or len(loaded) != len(wanted):
        return None
    sources = iter(loaded), iter(hits)
    samples = [next(sources[is_hit]) for is_hit in are_hits] if hits else loaded
    # Which sample drew is not known, and to load them again would draw twice.
    if drew:
        cache.job.board[FILLS_SINGLY] = 1
        return partial(default_collate, samples)
    return partial(_collate_and_store, request, samples, loaded, wanted, allocate)


def _each(dataset: Any, indexes: list[Any]) -> list[Any]:
    return [dataset[index] for index in indexes]


def _collate_and_store(
    request: Request,
    samples: list[Any],
    loaded: list[Any],
    wanted: list[Any],
    allocate: Allocate,
) -> Any:
    """The batch, or `ABSENT` if its samples must be loaded again, one by one."""
    cache, prefix, board = request.cache, request.prefix, request.cache.job.board
    # Whatever goes wrong, the usual way then makes the batch or raises torch's own error.
    try:
        batch, pickles, columns = _columns.take_apart(samples, cache.stamp, allocate)
    except Exception:
        board[FILLS_SINGLY] = 1
        return ABSENT
    if cache.may_store() and cache.watch and cache.watch.is_due_among(len(loaded)):
        cache.check_first(prefix, loaded, wanted)
    if cache.may_store():
        cache.store(prefix, add_rows, request.keys, pickles, columns)
    # Hits and misses make no batch together if a check has found fault with either.
    return ABSENT if board[IS_STOPPED] and len(loaded) < len(samples) else batch
