"""One process's use of the cache for one dataset: a lookup, and on a miss a load and a store."""

import os
import random
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from . import _names, _plain, _stamp
from ._arena import ABSENT, Arena
from ._flight import turn_to_load
from ._job import HITS, IS_STOPPED, MISSES, Job
from ._native import Board, Prefetch, add_sample, census, get_sample, stamp_of
from ._values import Writer, unpickle
from ._watch import Fault, Load, Verdict, Watch, as_stored

# A full arena searches itself before it refuses. The next store waits this many times as long.
BACK_OFF = 20
# A load of fewer seconds than this is not worth the system calls that let others wait for it.
SLOW_LOAD = 0.0003
# How many samples, spread over all indexes, are compared if the dataset was made otherwise.
PROBES = 8
# How many samples of a job's first batch are also loaded alone.
LOADED_ALONE = 4

# The arena has no room for another reader, view or value, or this process cannot use it.
UNAVAILABLE = (MemoryError, OSError)

# How many forks lie between the first process and this one. It is cheaper to read than the pid.
generation = 0


def _count_fork() -> None:
    global generation
    generation += 1


os.register_at_fork(after_in_child=_count_fork)


# With slots, MONAI's search through `__dict__`s does not reach the dataset and seed it again.
@dataclass(slots=True, eq=False, repr=False)
class Cache:
    """A worker starts with a new one. Each method's `prefix` is the start of the samples' keys."""

    dataset: Any
    arena: Arena
    job: Job
    # The start of all keys under the dataset's name, if it has one.
    named: bytes | None
    stamp: bytes
    copy: bool | None
    watch: Watch | None
    # Where hits and misses are counted.
    counts: Board
    generation: int = field(default_factory=lambda: generation)
    # Whether the last miss was slow and was stored, so that the next is worth waiting for.
    takes_turns: bool = True
    # Whether the last miss was quick and plain and drew nothing, as `_fill` needs.
    is_simple: bool = False
    is_full: bool = False
    full_until: float = 0.0
    warned: set[str] = field(default_factory=set)
    # The samples of the batch that the loader is making, if it has read them from a disk.
    fetched: Prefetch | None = None

    def sample(self, prefix: bytes | None, index: Any) -> Any:
        key, load = _names.key_of(prefix, index), self.dataset.__getitem__
        sample = self._lookup(key, load, index)
        if sample is not ABSENT:
            return sample
        if not self.takes_turns or key is None:
            return self._miss(key, load, index)
        with turn_to_load(self.arena, key):
            sample = self._look_again(key, load, index)
            return self._miss(key, load, index) if sample is ABSENT else sample

    def batch(self, prefix: bytes | None, indexes: Sequence[Any]) -> tuple[Any, bool]:
        """Asks the dataset's `__getitems__` for the misses. Also says if that gives samples."""
        load_many, load = self.dataset.__getitems__, self._load_alone
        keys = [_names.key_of(prefix, index) for index in indexes]
        samples = [self._lookup(key, load, index) for key, index in zip(keys, indexes, strict=True)]
        first = next((keys[at] for at, each in enumerate(samples) if each is ABSENT), None)
        with turn_to_load(self.arena, first) if first and self.takes_turns else nullcontext():
            for at, sample in enumerate(samples):
                if sample is ABSENT and self.takes_turns:
                    samples[at] = self._look_again(keys[at], load, indexes[at])
            missing = [at for at, sample in enumerate(samples) if sample is ABSENT]
            if not missing:
                return samples, True
            wanted = [indexes[at] for at in missing]
            batch, drew = self.load(load_many, wanted, len(wanted))
            is_list = isinstance(batch, list) and len(batch) == len(wanted)
            if is_list:
                batch = self._admit_batch([keys[at] for at in missing], batch, wanted, drew)
        if len(missing) == len(indexes):
            return batch, is_list
        # Hits and misses make no batch together if samples depend on their batch.
        if not is_list or self.job.board[IS_STOPPED]:
            return load_many(indexes), is_list
        for at, sample in zip(missing, batch, strict=True):
            samples[at] = sample
        return samples, True

    def trusts_any(self) -> bool:
        """Whether any hit can do without a check."""
        if watch := self.watch:
            watch.has_changed()
        return watch is None or bool(watch.trusted)

    def trusts(self, pickles: Sequence[bytes]) -> bool:
        """Whether the samples with these pickles need no check."""
        if self.watch is None or self.named is None:
            return True
        return self.watch.trusted.issuperset(map(self._origin, map(stamp_of, set(pickles))))

    def trust_own_samples(self) -> None:
        if self.watch:
            self.watch.trusted.add(self.stamp)

    def load(self, load: Load, index: Any, count: int) -> tuple[Any, bool]:
        """Loads `count` samples, and says whether that moved a stream of random numbers."""
        self.counts.add(MISSES, count)
        began = time.monotonic()
        loaded, drew = self.watch.observe(load, index) if self.watch else (load(index), False)
        took = time.monotonic() - began
        self.takes_turns, self.is_simple = took > SLOW_LOAD, took <= count * SLOW_LOAD and not drew
        return loaded, drew

    def check_first(self, prefix: bytes, batch: list[Any], indexes: list[Any]) -> None:
        """Loads the first sample of a batch again, and stores it if the two are the same."""
        load = self._load_alone if self.loads_batches() else self.dataset.__getitem__
        key, (parts, _) = _names.key_of(prefix, indexes[0]), self._take_apart(batch[0])
        if fault := self._admit(key, parts, load, indexes[0], False, True):
            self.stop(Fault.PADS if self._gives_again(batch, indexes) else fault)

    def loads_batches(self) -> bool:
        return bool(getattr(self.dataset, "__getitems__", None))

    def may_store(self) -> bool:
        is_waiting = self.is_full and time.monotonic() < self.full_until
        return not (is_waiting or self.job.board[IS_STOPPED])

    def store(self, prefix: bytes, add: Callable[..., None], *arguments: Any) -> bool:
        """Calls `add_sample` or `add_rows`, and says whether there was room."""
        began = time.monotonic()
        try:
            add(self.arena, *arguments)
        except UNAVAILABLE as error:
            now = time.monotonic()
            self.is_full, self.full_until = True, now + BACK_OFF * (now - began)
            self._go_on_without(error)
            if isinstance(error, MemoryError) and self.job.learn(b"full"):
                if self.arena.disk:
                    self._warn(f"further samples are not cached: {error}")
                self.name_others(prefix.split(b"/")[-2])
            return False
        self.is_full = False
        return True

    def stop(self, fault: Fault) -> None:
        self.job.board[IS_STOPPED] = 1
        # Stale samples may be right for the job that stored them. These are right for no job.
        if fault in (Fault.VARIES, Fault.PADS) and self.named:
            with suppress(*UNAVAILABLE):
                self.arena._remove_prefixed(self.named)
        self._warn(f"caching has stopped, because {fault.value}")

    def name_others(self, length: bytes) -> None:
        """Warns if named datasets, or this one with another length, fill the arena."""
        with suppress(*UNAVAILABLE):
            own = census(self.arena, self.named, False).get(length, (0, 0))[0] if self.named else 0
            listed = [
                f"{others} of {name!r}"
                for name, (count, _) in _names.datasets(self.arena, False).items()
                if (others := count - own * (_names.prefix_of(name) == self.named)) > 0
            ]
            if listed:
                self._warn(
                    "the arena is full, so further samples are not cached. It also holds samples "
                    f"of other datasets: {', '.join(listed)}. arena.drop_dataset(name) removes one."
                )

    def _origin(self, stamp: bytes) -> bytes:
        """One check stands for all other jobs whose datasets were made alike."""
        return stamp if stamp == self.stamp else _stamp.without_job(stamp)

    def _lookup(self, key: bytes | None, load: Load, index: Any) -> Any:
        if key is None or self.job.board[IS_STOPPED]:
            return ABSENT
        try:
            found = get_sample(self.arena, key, self.copy, self.fetched)
        except UNAVAILABLE as error:
            self._go_on_without(error)
            return ABSENT
        if found is None:
            return ABSENT
        sample, stamp = found
        if watch := self.watch:
            origin = self._origin(stamp)
            if watch.has_changed() or origin not in watch.trusted:
                if not (
                    watch.is_fresh(sample, origin, load, index) and self._probe(key, stamp, load)
                ):
                    self.stop(Fault.STALE)
                    return ABSENT
                watch.trusted.add(origin)
        self.counts.add(HITS, 1)
        return sample

    def _look_again(self, key: bytes | None, load: Load, index: Any) -> Any:
        """A lookup that counts as no second miss."""
        try:
            is_there = key is not None and key in self.arena
        except UNAVAILABLE:
            return ABSENT
        return self._lookup(key, load, index) if is_there else ABSENT

    def _probe(self, key: bytes, stamp: bytes, load: Load) -> bool:
        """If a dataset that was made otherwise stored `key`, compares more of its samples."""
        made = _stamp.without_job(stamp)
        if not (self.watch and stamp and self.stamp) or made == _stamp.without_job(self.stamp):
            return True
        if self.job.knows(made):
            return True
        prefix = key[: key.rindex(b"/") + 1]
        length = prefix.split(b"/")[-2]
        for index in _spread(int(length) if length.isdigit() else 0):
            with suppress(*UNAVAILABLE):
                found = get_sample(self.arena, b"%b%d" % (prefix, index), self.copy, None)
                if found and not self.watch.repeat(found[0], load, index)[0]:
                    return False
        settings = _stamp.other_settings(self.dataset, self.stamp, stamp)
        if self.job.learn(made) and settings:
            self._warn(
                "the samples under this name come from a dataset that was made otherwise: it "
                f"differs in {' or '.join(settings)}. They are used, because those that were "
                "compared are equal. If others may differ, give this dataset a new name=."
            )
        return True

    def _load_alone(self, index: Any) -> Any:
        batch = self.dataset.__getitems__([index])
        return batch[0] if isinstance(batch, list) and len(batch) == 1 else batch

    def _miss(self, key: bytes | None, load: Load, index: Any) -> Any:
        loaded, drew = self.load(load, index, 1)
        parts, sample = self._take_apart(loaded)
        if fault := self._admit(key, parts, load, index, drew, False):
            self.stop(fault)
        return sample

    def _admit_batch(
        self, keys: list[bytes | None], batch: list[Any], indexes: list[Any], drew: bool
    ) -> list[Any]:
        """Samples that are padded to their batch's longest show it only if they are shorter."""
        is_first = len(batch) > 1 and self.job.learn(b"a batch")
        taken = [self._take_apart(loaded) for loaded in batch]
        for at, (parts, _) in enumerate(taken):
            is_due = is_first and at < LOADED_ALONE
            fault = self._admit(keys[at], parts, self._load_alone, indexes[at], drew, is_due)
            if fault:
                self.stop(Fault.PADS if self._gives_again(batch, indexes) else fault)
        return [sample for _, sample in taken]

    def _gives_again(self, batch: list[Any], indexes: list[Any]) -> bool:
        with suppress(Exception):
            if self.watch and len(batch) > 1 and self.loads_batches():
                return self.watch.repeat(as_stored(batch), self.dataset.__getitems__, indexes)[0]
        return False

    def _take_apart(self, loaded: Any) -> tuple[list[Any] | None, Any]:
        """A sample's parts, if it may be cached, and the sample as a later hit will give it."""
        if self.copy:
            try:
                return _plain.take_apart(loaded)
            except (_plain.NotPlain, RecursionError):
                pass
        self.is_simple, writer = False, Writer()
        try:
            parts = writer.parts_of(loaded)
            sample = unpickle(parts, self.copy)
        except Exception as error:
            self._warn(f"a sample is not cached, because it cannot be pickled: {error!r}")
            return None, loaded
        if writer.needs_gradients:
            self._warn("a sample is not cached, because gradients could not flow back to it.")
            return None, loaded
        return parts, sample

    def _admit(
        self,
        key: bytes | None,
        parts: list[Any] | None,
        load: Load,
        index: Any,
        drew: bool,
        is_due: bool,
    ) -> Fault | None:
        """Stores a sample if that is allowed. After one that is not stored, nobody should wait."""
        verdict: Fault | Verdict = Verdict.SKIP
        if key and parts and self.may_store():
            watch = self.watch
            verdict = watch.judge_miss(parts, load, index, drew, is_due) if watch else Verdict.STORE
            if verdict is Verdict.STORE:
                parts[0] = b"".join((parts[0], self.stamp))
                if self.store(key[: key.rindex(b"/") + 1], add_sample, key, parts):
                    return None
        self.takes_turns = False
        if isinstance(verdict, Fault):
            return verdict
        if isinstance(verdict.value, str):
            self._warn(verdict.value.format(index))
        return None

    def _go_on_without(self, error: Exception) -> None:
        if not isinstance(error, MemoryError | TimeoutError):
            self._warn(f"this process goes on without the cache: {error}")

    def _warn(self, message: str) -> None:
        if (topic := message.partition(":")[0]) not in self.warned:
            self.warned.add(topic)
            warnings.warn(f"pinhold.CachedDataset: {message}", stacklevel=2)


def _spread(length: int) -> list[int]:
    """An index from each of PROBES equal stretches. Even steps could fall in with a pattern."""
    bounds, chooser = [length * at // PROBES for at in range(PROBES + 1)], random.Random(0)
    stretches = map(range, bounds, bounds[1:])
    return [chooser.choice(stretch) for stretch in stretches if stretch]
