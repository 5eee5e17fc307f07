"""A job: one `CachedDataset`, with the copies of it that worker processes have.

Each copy has joined one board, which the arena frees with its last user. So any process can tell
that a job is over, and remove the keys that it left.
"""

import atexit  # noqa: F401  # `weakref.finalize` would import it later, perhaps amid a fork.
import hashlib
import os
import weakref
from contextlib import suppress
from typing import Any

from ._arena import Arena
from ._native import Board

PREFIX = b"py1.job:"
# A token's lengths, in hexadecimal digits: the board's handle, then a random number.
HANDLE_LEN = 32
TOKEN_LEN = HANDLE_LEN + 16

# The words of a board. From FACTS on they are a hash table of what the job has learnt.
HITS, MISSES, JUDGED, IS_STOPPED, IS_SLOW, FILLS_SINGLY, FACTS = range(7)


class Job:
    """Joins the job that has `token` if it is still going, and otherwise starts one."""

    def __init__(self, arena: Arena, token: bytes | None = None) -> None:
        self.arena, self.board = arena, Board()
        self.token: bytes | None = None
        # The start of the job's keys, or None if the job could get no board in the arena.
        self.prefix: bytes | None = None
        with suppress(MemoryError, TimeoutError, PermissionError):
            arena._reclaim()
            board = _board(arena, token) if token else None
            if token is None or board is None:
                for other in arena._following(PREFIX, TOKEN_LEN):
                    _clear_if_over(arena, other)
                board = Board.create(arena)
                token = ((board.handle or b"") + os.urandom(8)).hex().encode()
            self.board, self.token, self.prefix = board, token, PREFIX + token + b"/"
            weakref.finalize(self, _leave, arena, token, board)

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (self.arena, self.token)

    def knows(self, fact: bytes) -> bool:
        """Whether any process has learnt `fact`. A fact may be forgotten for a later one."""
        word, digest = _slot(fact)
        return self.board[word] == digest

    def learn(self, fact: bytes) -> bool:
        """Notes `fact` for all processes, and says whether it was news."""
        is_news = not self.knows(fact)
        word, digest = _slot(fact)
        self.board[word] = digest
        return is_news

    def reset(self) -> None:
        for word in range(Board.WORDS):
            self.board[word] = 0


def _slot(fact: bytes) -> tuple[int, int]:
    digest = int.from_bytes(hashlib.blake2b(fact, digest_size=8).digest())
    return FACTS + digest % (Board.WORDS - FACTS), digest


def _board(arena: Arena, token: bytes) -> Board | None:
    return Board.join(arena, bytes.fromhex(token[:HANDLE_LEN].decode()))


def _clear_if_over(arena: Arena, token: bytes) -> None:
    with suppress(ValueError):  # The key only looks like a job's.
        if _board(arena, token) is None:
            arena._remove_prefixed(PREFIX + token)


def _leave(arena: Arena, token: bytes, board: Board) -> None:
    board.leave()
    # If the arena is closed or stuck, the next job clears up.
    with suppress(ValueError, OSError, MemoryError):
        arena._reclaim()
        _clear_if_over(arena, token)
