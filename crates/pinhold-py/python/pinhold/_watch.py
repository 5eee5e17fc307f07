"""Looks for signs that caching a dataset would change what it gives."""

import enum
import operator
from collections.abc import Callable
from typing import Any

from ._same import same
from ._streams import Streams, attributes
from ._values import Writer, unpickle

# Caching stops once this many samples in a row draw random numbers, even if none of them varies.
MAX_DRAWING = 16
# After this many samples that set the seed, the dataset is believed to set it for every sample.
MAX_SEEDINGS = 3

Load = Callable[[], Any]


class Fault(enum.Enum):
    VARIES = (
        "the dataset gave two different results for one index. Move random augmentation to "
        "transform=, which runs after the cache."
    )
    DRAWS = (
        "the dataset draws random numbers. Move random augmentation to transform=, which runs "
        "after the cache, or pass check=False if it is another thread that draws them."
    )
    STALE = (
        "the dataset gives a different result from the one in the arena. If the data has changed, "
        "give it a new name= or call clear(). If it is random, move that to transform=."
    )
    BATCHES = "the dataset's __getitems__ does not return a list of samples."


class Watch:
    """One process's checks of one dataset. They load samples again, and so must be rare."""

    def __init__(self, dataset: object, trusts_hits: bool) -> None:
        self.dataset = dataset
        self.streams = Streams(dataset)
        self.misses = 0
        self.next_check = 1
        self.drawing = 0
        self.seedings = 0
        # The dataset's attributes when it was last known to agree with the cache.
        self.attributes = attributes(dataset) if trusts_hits else None

    def doubts_hits(self) -> bool:
        """Hits are doubted until one is checked, and again once an attribute is assigned to."""
        before, now = self.attributes, attributes(self.dataset)
        return before is None or len(before) != len(now) or any(map(operator.is_not, before, now))

    def observe(self, load: Load) -> tuple[Any, bool]:
        """Loads, and says whether that moved a stream of random numbers."""
        before, had_doubts = self.streams.state(), self.doubts_hits()
        try:
            return load(), self.streams.state() != before
        finally:
            # What a dataset assigns to while it loads, such as an open file, is no cause for doubt.
            if not had_doubts:
                self.attributes = attributes(self.dataset)

    def judge_miss(self, parts: list[memoryview], load: Load, drew: bool) -> Fault | bool:
        """Whether a sample may be cached, given whether loading it moved a stream."""
        self.misses += 1
        is_due, drew = self.misses >= self.next_check, drew and self.seedings < MAX_SEEDINGS
        if is_due:
            self.next_check *= 8
            self.streams = Streams(self.dataset)
        if is_due or drew:
            is_same, draws_again = self.repeat(unpickle(parts, copy=True), load)
            if not is_same:
                return Fault.VARIES
            if drew and draws_again:
                self.drawing += 1
                return Fault.DRAWS if self.drawing >= MAX_DRAWING else False
            # A second load that leaves the streams where the first did has set their seed. In a
            # batch, though, it may have been another sample that moved them.
            if drew and not getattr(self.dataset, "__getitems__", None):
                self.seedings += 1
        self.drawing = 0
        return True

    def is_fresh(self, hit: object, load: Load) -> bool:
        self.streams = Streams(self.dataset)
        is_same, _ = self.repeat(hit, load)
        self.attributes = attributes(self.dataset)
        return is_same

    def repeat(self, sample: object, load: Load) -> tuple[bool, bool]:
        """Whether loading gives `sample`, which has been unpickled, and whether that draws."""
        with self.streams.undisturbed():
            again, draws = self.observe(load)
        try:
            again = unpickle(Writer().parts_of(again), copy=True)
        except Exception:
            return False, draws
        return same(sample, again), draws
