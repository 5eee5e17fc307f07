"""Which batches the loader may take from a cache, or put there, as a whole."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset
from torch.utils.data._utils.collate import default_collate_fn_map

from ._cache import Cache
from ._collate import is_torchs
from ._dataset import CachedDataset
from ._native import SampleKeys


class Request(NamedTuple):
    """The samples of one batch. Each key is the `prefix` and one of the `numbers`."""

    cache: Cache
    prefix: bytes
    keys: SampleKeys
    numbers: list[int]
    # The same numbers as the wrapped dataset gets them, which may be NumPy's or torch's.
    indexes: list[Any]


def cached_under(dataset: Any) -> CachedDataset | None:
    """The `CachedDataset` that this is, or that this is a subset of."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset if isinstance(dataset, CachedDataset) else None


def is_cached(dataset: Any) -> bool:
    """Whether this is a `CachedDataset` or a subset of one, and torch collates in its own way."""
    is_usual = all(map(is_torchs, default_collate_fn_map.values()))
    return is_usual and cached_under(dataset) is not None


def request_for(dataset: Any, indexes: Any, only_reads: bool = False) -> Request | None:
    """Gives None if the samples must go through `__getitem__`, which raises any error itself.

    With `only_reads`, the caller will let them, and only wants their keys.
    """
    # An iterator could be read only once.
    if not isinstance(indexes, list | tuple | np.ndarray):
        return None
    with suppress(Exception):
        while type(dataset) is Subset:
            dataset, indexes = dataset.dataset, [dataset.indices[index] for index in indexes]
        numbers = indexes = indexes if type(indexes) is list else list(indexes)
        if type(indexes[0]) is not int:
            numbers = [each.item() if _is_integer(each) else each for each in indexes]
        found = dataset._for_batches(only_reads)
        if found and (keys := SampleKeys.of(found[1], numbers)):
            return Request(found[0], found[1], keys, numbers, indexes)
    return None


def _is_integer(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return bool(index.ndim == 0 and index.dtype in (torch.int32, torch.int64))
    return isinstance(index, np.generic) and index.dtype.kind in "iu"
