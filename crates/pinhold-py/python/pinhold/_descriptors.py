"""How a pickle of an arena leads to the arena's file when no name does.

The pickle names a descriptor of the process that made it, which any process of that user can open
through `/proc`, any number of times.
"""

import os
from typing import NamedTuple

from ._native import Store

_kept: set[Store] = set()


class Lent(NamedTuple):
    """A descriptor of some process. Like multiprocessing's `DupFd`, it gives one by `detach`."""

    process: int
    descriptor: int
    # The file's device and inode. The process may have ended, and the numbers be another's now.
    file: tuple[int, int]

    def detach(self) -> int:
        path = f"/proc/{self.process}/fd/{self.descriptor}"
        try:
            if _identity(os.stat(path)) == self.file:
                return os.open(path, os.O_RDWR | os.O_CLOEXEC)
        except FileNotFoundError:
            pass
        raise FileNotFoundError(
            f"cannot unpickle the arena: no name leads to it, and process {self.process}, which "
            "pickled it, has closed it or has ended."
        )


def lend(descriptor: int) -> Lent:
    return Lent(os.getpid(), descriptor, _identity(os.fstat(descriptor)))


def keep(arena: Store) -> Lent:
    """Lends a descriptor that stays open until the arena is closed, even if it is dropped first."""
    _kept.add(arena)
    return lend(arena._fileno())


def let_go(arena: Store) -> None:
    _kept.discard(arena)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
