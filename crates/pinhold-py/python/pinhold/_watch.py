"""Looks for signs that caching a dataset would change what it gives."""

import enum
import time
from collections.abc import Callable
from operator import is_
from typing import Any

from ._job import IS_SLOW, JUDGED, Job
from ._same import same
from ._stamp import fingerprint
from ._streams import Streams, namespace
from ._values import Writer, unpickle

# A job loads the samples with these numbers twice.
DUE = frozenset(8**power for power in range(16))
# After this many samples in a row that draw random numbers, no such sample is loaded twice.
MAX_DRAWING = 16
# After this many samples that set the seed, the dataset is believed to set it for every sample.
MAX_SEEDINGS = 3
# A check of more seconds than this is not repeated by each worker of each epoch.
SLOW_CHECK = 0.05

# Loads the sample or the batch that has an index or a list of them.
Load = Callable[[Any], Any]


class Fault(enum.Enum):
    """A reason to stop caching."""

    VARIES = (
        "the dataset gave two different results for one index. Move random augmentation to "
        "transform=, which runs after the cache."
    )
    STALE = (
        "the dataset gives a different result from the one in the arena. If the data has changed, "
        "give it a new name= or call clear(). If it is random, move that to transform=."
    )
    BATCHES = "the dataset's __getitems__ does not return a list of samples."
    PADS = (
        "a sample depends on the other samples of its batch, as it does with padding to the "
        "longest. Pad in the loader's collate_fn, or to a fixed length."
    )


class Verdict(enum.Enum):
    """What becomes of a sample that was missed. A text is a warning, with a place for the index."""

    STORE = 0
    SKIP = 1
    RANDOM = (
        "a sample that draws random numbers is not cached: the dataset gave two different results "
        "for index {!r}. That is harmless if it replaces a corrupt file with another. Move random "
        "augmentation to transform=, which runs after the cache."
    )
    DRAWS = (
        "a sample that draws random numbers is not cached: many in a row have. Move random "
        "augmentation to transform=, which runs after the cache, or pass check=False if it is "
        "another thread that draws them."
    )


class Watch:
    """One process's checks of one dataset. They load samples again, and so must be rare."""

    def __init__(self, dataset: object, job: Job) -> None:
        self.dataset, self.job = dataset, job
        self._streams: Streams | None = None
        self.misses = self.drawing = self.seedings = 0
        # The origins of the samples that agreed with the dataset while it had these attributes.
        self.trusted: set[bytes] = set()
        self.attributes = [*namespace(dataset).values()]

    def has_changed(self) -> bool:
        """Whether an attribute was assigned to since the last call, which ends all trust."""
        before, now = self.attributes, namespace(self.dataset).values()
        if len(before) == len(now) and all(map(is_, before, now)):
            return False
        self.attributes, self._streams = [*now], None
        self.trusted.clear()
        return True

    def observe(self, load: Load, index: Any) -> tuple[Any, bool]:
        """Loads, and says whether that moved a stream of random numbers."""
        self.misses += 1
        if self.has_changed() or self._streams is None or self.misses in DUE:
            self._streams = Streams(self.dataset)
        streams = self._streams
        before = streams.mark()
        try:
            return load(index), streams.mark() != before
        finally:
            # What a dataset assigns to while it loads, such as an open file, is no cause for doubt.
            self.attributes = [*namespace(self.dataset).values()]

    def judge_miss(
        self, parts: list[Any], load: Load, index: Any, drew: bool, is_due: bool
    ) -> Fault | Verdict:
        """Whether a sample may be cached, given whether loading it moved a stream."""
        drew = drew and self.seedings < MAX_SEEDINGS
        if drew and self.drawing >= MAX_DRAWING:
            return Verdict.DRAWS
        if self.job.board.add(JUDGED, 1) in DUE or drew or is_due:
            sample = unpickle([memoryview(part) for part in parts], copy=True)
            is_same, draws_again = self.repeat(sample, load, index)
            if draws_again and (drew or not is_same):
                self.drawing += 1
                return Verdict.SKIP if is_same else Verdict.RANDOM
            if not is_same:
                return Verdict.RANDOM if drew and not is_due else Fault.VARIES
            # A second load that leaves the streams where the first did has set their seed. In a
            # batch, though, it may have been another sample that moved them.
            if drew and not getattr(self.dataset, "__getitems__", None):
                self.seedings += 1
        self.drawing = 0
        return Verdict.STORE

    def is_due_among(self, count: int) -> bool:
        """Counts `count` misses at once, and says whether one of them must be checked."""
        last = self.job.board.add(JUDGED, count)
        return any(last - count < number <= last for number in DUE)

    def is_fresh(self, hit: object, origin: bytes, load: Load, index: Any) -> bool:
        """Whether the dataset still gives a sample that it gave, or that one made alike gave."""
        fact = self._state_with(origin) if self.job.board[IS_SLOW] else None
        if fact and self.job.knows(fact):
            return True
        is_same, _ = self.repeat(hit, load, index)
        if fact and is_same:
            self.job.learn(fact)
        return is_same

    def _state_with(self, origin: bytes) -> bytes:
        # A fingerprint cannot see into every object, but a forked worker sees that it is another.
        identities = hash((*map(id, self.attributes),))
        return b"%b%b%d" % (origin, fingerprint(self.dataset), identities)

    def repeat(self, sample: object, load: Load, index: Any) -> tuple[bool, bool]:
        """Whether loading gives `sample`, which has been unpickled, and whether that draws."""
        began, self._streams = time.monotonic(), Streams(self.dataset)
        with self._streams.undisturbed():
            again, draws = self.observe(load, index)
        if time.monotonic() - began > SLOW_CHECK:
            self.job.board[IS_SLOW] = 1
        try:
            again = as_stored(again)
        except Exception:
            return False, draws
        return same(sample, again), draws


def as_stored(sample: object) -> Any:
    return unpickle(Writer().parts_of(sample), copy=True)
