"""A job: one `CachedDataset`, with the copies of it that worker processes have.

Each copy has a view of one frozen block. The arena frees the block with its last view, however the
processes end. So any process can tell that a job is over, and remove the keys that it left.
"""

import atexit  # noqa: F401  # `weakref.finalize` would import it later, perhaps amid a fork.
import os
import weakref
from contextlib import suppress
from typing import Any

from ._arena import Arena
from ._native import View

PREFIX = b"py1.job:"
# A token's lengths, in hexadecimal digits: the block's handle, then a random number.
HANDLE_LEN = 32
TOKEN_LEN = HANDLE_LEN + 16


class Job:
    """Joins the job that has `token` if it is still going, and otherwise starts one."""

    def __init__(self, arena: Arena, token: bytes | None = None) -> None:
        self.arena = arena
        self.token: bytes | None = None
        # The start of the job's keys, or None if the arena had no room for the job's block.
        self.prefix: bytes | None = None
        with suppress(MemoryError, TimeoutError):
            arena._reclaim()
            view = _view(arena, token) if token else None
            if token is None or view is None:
                for other in arena._following(PREFIX, TOKEN_LEN):
                    _clear_if_over(arena, other)
                view = arena._freeze()
                token = ((view.handle or b"") + os.urandom(8)).hex().encode()
            self.token, self.prefix = token, PREFIX + token + b"/"
            weakref.finalize(self, _leave, arena, token, [view])

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.arena, self.token)


def _view(arena: Arena, token: bytes) -> View | None:
    return arena._view_frozen(bytes.fromhex(token[:HANDLE_LEN].decode()))


def _clear_if_over(arena: Arena, token: bytes) -> None:
    with suppress(ValueError):  # The key only looks like a job's.
        if _view(arena, token) is None:
            arena._remove_prefixed(PREFIX + token)


def _leave(arena: Arena, token: bytes, views: list[View]) -> None:
    views.clear()
    # If the arena is closed or stuck, the next job clears up.
    with suppress(ValueError, OSError, MemoryError):
        arena._reclaim()
        _clear_if_over(arena, token)
