"""The memory of large batches that are made without workers, which is used again.

malloc gives such memory back to the kernel, or splits it. A batch then pays for a fault on each of
its pages, which takes longer than to fill it.
"""

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# A smaller storage is left to torch.
LARGE = 1 << 20
# How many unused buffers are kept.
MAX_SPARES = 8
# As torch's own storages are aligned.
ALIGN = 64


class Spares:
    """A buffer comes back when its last tensor is gone. The unused ones go with this object."""

    def __init__(self) -> None:
        self._unused: deque[NDArray[np.uint8]] = deque(maxlen=MAX_SPARES)

    def storage(self, size: int) -> Any:
        """A private storage of `size` bytes, or None if that is small."""
        if size < LARGE:
            return None
        whole = self._take(size + ALIGN)
        start = -whole.ctypes.data % ALIGN
        lent = whole[start : start + size]
        weakref.finalize(lent, _give_back, weakref.ref(self._unused), whole).atexit = False
        return torch.frombuffer(lent, dtype=torch.uint8).untyped_storage()

    def _take(self, size: int) -> NDArray[np.uint8]:
        # Another thread may take the last one meanwhile.
        with suppress(IndexError):
            for _ in range(len(self._unused)):
                if len(whole := self._unused.pop()) == size:
                    return whole
                self._unused.appendleft(whole)
        return np.empty(size, np.uint8)


def _give_back(home: "weakref.ref[deque[Any]]", whole: NDArray[np.uint8]) -> None:
    if (unused := home()) is not None:
        unused.append(whole)
