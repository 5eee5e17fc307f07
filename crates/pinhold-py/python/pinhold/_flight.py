"""Single flight: of all processes that miss one sample at once, one loads it and the others wait.

The loader has a POSIX lock on a byte far beyond the end of the arena's file. The kernel gives that
up when the process dies, and no forked child inherits it. A lock that is lost or shared by mistake
costs only a second load.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from zlib import crc32

from ._arena import Arena

FIRST_BYTE = 1 << 60
# A waiter sleeps for this part of the time that it has waited, and at least this many seconds.
NAP_RATIO = 1 / 16
MIN_NAP = 0.0002


@contextmanager
def turn_to_load(arena: Arena, key: bytes) -> Iterator[None]:
    """Enters once no other process is loading `key`, or after the arena's `lock_timeout`."""
    place = arena._fileno(), FIRST_BYTE + crc32(key)
    if _try(fcntl.LOCK_EX, *place):
        try:
            yield
        finally:
            _try(fcntl.LOCK_UN, *place)
        return
    began = time.monotonic()
    while (waited := time.monotonic() - began) < arena._lock_timeout:
        time.sleep(max(MIN_NAP, waited * NAP_RATIO))
        # The waiters keep no lock. If the sample was not cached, they then load it side by side.
        if _try(fcntl.LOCK_SH, *place):
            _try(fcntl.LOCK_UN, *place)
            break
    yield


def _try(operation: int, descriptor: int, byte: int) -> bool:
    """False if another process has the lock. Where locks fail, nobody waits."""
    with suppress(OSError):
        try:
            blocks = operation == fcntl.LOCK_UN
            fcntl.lockf(descriptor, operation if blocks else operation | fcntl.LOCK_NB, 1, byte)
        except BlockingIOError:
            return False
    return True
