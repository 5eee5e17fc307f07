"""torch's DataLoader, with a faster way to make each batch and to bring it out of a worker."""

import copy
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any, TypeVar

import torch.utils.data
from torch.utils.data import default_collate, get_worker_info

from ._ahead import Ahead, has_disk, may_run_ahead, read_together
from ._arena import ABSENT
from ._channel import Channel
from ._collate import Collate, send
from ._device import OnDevice, mover
from ._fill import load_misses
from ._gather import Gatherer
from ._request import is_cached, request_for
from ._spares import Spares

Sample = TypeVar("Sample", covariant=True)

# By each loader's id.
_KEPT: dict[int, tuple[Spares, Gatherer]] = {}


class DataLoader(torch.utils.data.DataLoader[Sample]):  # type: ignore[misc]
    """`torch.utils.data.DataLoader`, with the same arguments and, for one seed, the same batches.

    Workers make their batches in shared memory that is used again, and that does not count against
    `/dev/shm`. A batch of a `CachedDataset` is copied straight from its arena.

    With `device`, batches arrive there. A GPU copies them from where the workers wrote them.
    """

    __module__ = "pinhold"

    # Not `device`, which a subclass may use for a purpose of its own.
    _pinhold_device: torch.device | None = None

    def __init__(self, *arguments: Any, device: Any = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if device is not None:
            self.device = self._pinhold_device = torch.device(device)

    def _get_iterator(self) -> Any:
        # torch's iterator is made for a changed copy. Frameworks read a loader's attributes to make
        # another like it, so those stay what the caller gave.
        changed: Any = copy.copy(self)
        channel, collate_fn = _channel_and_collate_fn(self)
        vars(changed).update(_changes(self, channel, collate_fn))
        if (device := self._pinhold_device) is None:
            return super(DataLoader, changed)._get_iterator()
        move, changed.pin_memory = mover(device, channel), self.pin_memory and device.type != "cuda"
        return OnDevice(super(DataLoader, changed)._get_iterator(), move)


def _signature() -> inspect.Signature:
    """Frameworks read the names of a loader's arguments, to make another like it."""
    torchs = inspect.signature(torch.utils.data.DataLoader.__init__)
    device = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default=None)
    return torchs.replace(parameters=[*torchs.parameters.values(), device])


DataLoader.__init__.__signature__ = _signature()  # type: ignore[attr-defined]


def _channel_and_collate_fn(loader: DataLoader[Any]) -> tuple[Channel | None, Any]:
    collate_fn: Any = loader.collate_fn
    channel = None
    if type(collate_fn) is Collate:
        collate_fn, channel = collate_fn.collate_fn, collate_fn._channel
    if not loader.num_workers:
        channel = None
    elif channel is None:
        # A worker has its prefetched batches and the caller's. A lone one also has the one before.
        channel = Channel(None, loader.prefetch_factor + (2 if loader.num_workers == 1 else 1))
    return channel, collate_fn


def _changes(loader: DataLoader[Any], channel: Channel | None, collate_fn: Any) -> dict[str, Any]:
    dataset, batches = loader.dataset, loader.batch_sampler
    collate = partial(_collate, channel, collate_fn) if channel else loader.collate_fn
    reads_disk = batches is not None and has_disk(dataset)
    if batches is not None and collate_fn is default_collate and is_cached(dataset):
        memory, gatherer = (channel, Gatherer()) if channel else _kept_for(loader)
        make = partial(_gather, memory, gatherer, dataset)
    elif reads_disk:
        make = partial(_load_and_collate, dataset, collate)
    else:
        return {"collate_fn": collate}
    is_ahead = reads_disk and not loader.num_workers and may_run_ahead(batches)
    return {
        "dataset": _Indexes(),
        "batch_sampler": Ahead(batches, dataset) if is_ahead else batches,
        "collate_fn": partial(read_together, dataset, make) if reads_disk else make,
        "worker_init_fn": partial(_start_worker, dataset, loader.worker_init_fn),
    }


def _kept_for(loader: DataLoader[Any]) -> tuple[Spares, Gatherer]:
    """They outlast an epoch, but are no attribute, which frameworks would copy."""
    if id(loader) not in _KEPT:
        _KEPT[id(loader)] = Spares(), Gatherer()
        weakref.finalize(loader, _KEPT.pop, id(loader), None)
    return _KEPT[id(loader)]


def _collate(channel: Channel, collate_fn: Callable[[Any], Any], samples: Any) -> Any:
    return send(channel.sender(), partial(collate_fn, samples))


class _Indexes:
    """Stands in for a cached dataset, so that the `collate_fn` gets a batch's indexes."""

    def __getitems__(self, indexes: Any) -> Any:
        return indexes


def _start_worker(dataset: Any, worker_init_fn: Callable[[int], Any] | None, worker: int) -> None:
    # The caller's code must find its own dataset in the worker's information, which is frozen.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _gather(memory: Channel | Spares, gatherer: Gatherer, dataset: Any, indexes: Any) -> Any:
    make: Any
    if isinstance(memory, Spares):
        make, allocate = call, memory.storage
    else:
        sender = memory.sender()
        make, allocate = partial(send, sender), sender.storage
    batch = ABSENT
    if request := request_for(dataset, indexes):
        batch = make(partial(gatherer.batch, request, allocate))
        if batch is ABSENT and (collate_and_store := load_misses(request, allocate)):
            batch = make(collate_and_store)
    return make(partial(default_collate, _load(dataset, indexes))) if batch is ABSENT else batch


def _load_and_collate(dataset: Any, collate: Callable[[Any], Any], indexes: Any) -> Any:
    return collate(_load(dataset, indexes))


def _load(dataset: Any, indexes: Any) -> Any:
    load_many = getattr(dataset, "__getitems__", None)
    return load_many(indexes) if load_many else [dataset[index] for index in indexes]
