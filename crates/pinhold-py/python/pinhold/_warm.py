"""Filling the cache ahead of the first epoch."""

import sys
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

# Loads these samples into the cache, and says whether more are worth loading.
Fill = Callable[[list[Any]], bool]

MAX_CHUNK = 32
# A worker gets at least this many chunks, so that all end at about one time.
MIN_CHUNKS = 8

_workers_fill: Fill


def warm(fill: Fill, indexes: list[Any], workers: int, title: str | None) -> bool:
    """Says whether all of `indexes` were loaded. Without a `title` there is no progress bar."""
    from tqdm.auto import tqdm

    size = max(2, min(MAX_CHUNK, len(indexes) // (MIN_CHUNKS * max(workers, 1))))
    chunks = [indexes[at : at + size] for at in range(0, len(indexes), size)]
    with (
        closing(_fill_all(fill, chunks, workers)) as outcomes,
        tqdm(desc=title, total=len(indexes), unit="sample", disable=title is None) as bar,
    ):
        for chunk, goes_on in zip(chunks, outcomes, strict=False):
            bar.update(len(chunk))
            if not goes_on:
                return False
    return True


def _fill_all(fill: Fill, chunks: list[list[Any]], workers: int) -> Generator[bool, None, None]:
    if not workers:
        yield from map(fill, chunks)
        return
    from concurrent.futures import ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(fill,))
    try:
        yield from pool.map(_work, chunks)
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(fill: Fill) -> None:
    global _workers_fill
    _workers_fill = fill
    # A DataLoader's workers do the same. torch's threads hang in a forked child of their user.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _work(chunk: list[Any]) -> bool:
    return _workers_fill(chunk)
