"""The loader over four times the memory. It takes filters, and prints a line of JSON for each row.

Each epoch has a new process, and one cgroup limits its arena and its page cache alike. Before the
timed epoch, a part of another fills that memory.
"""

import json
import mmap
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import torch

import pinhold
from loader import IMAGE_SHAPE, touch_every_page

IMAGE_LEN = 3 * 224 * 224
BATCH_SIZE = 64
# What a side gets beyond the memory for its data, for its workers and its batches.
ALLOWANCE = 256 << 20
TURNS = 3

warnings.filterwarnings("ignore", "The given buffer is not writable|This DataLoader will create")


class Source:
    """`way` is "memmap" or "lmdb", perhaps followed by "random" to turn off reading ahead."""

    def __init__(self, folder: Path, count: int, way: str) -> None:
        self.folder, self.count, self.way = folder, count, way
        self.read: Any = None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Any:
        self.read = self.read or self._open()
        image = torch.frombuffer(self.read(index), dtype=torch.uint8)
        return image.view(IMAGE_SHAPE), index % 1000

    def _open(self) -> Any:
        is_random = self.way.endswith("random")
        if self.way.startswith("lmdb"):
            options = {"readonly": True, "lock": False, "readahead": not is_random}
            reading = lmdb.open(str(self.folder / "lmdb"), **options).begin(buffers=True)
            return lambda index: reading.get(index.to_bytes(4))
        with (self.folder / "images").open() as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM if is_random else mmap.MADV_NORMAL)
        return lambda index: memoryview(mapped)[index * IMAGE_LEN :][:IMAGE_LEN]


def cached(folder: Path, count: int) -> Any:
    size, disk_size = count * IMAGE_LEN // 4, 2 * count * IMAGE_LEN
    arena = pinhold.Arena(size=size, disk=folder / "disk", disk_size=disk_size)
    return pinhold.CachedDataset(Source(folder, count, "memmap"), arena, name="images")


def write_files(folder: Path, count: int) -> None:
    image = np.random.default_rng(0).integers(0, 256, IMAGE_LEN, np.uint8)
    database = lmdb.open(str(folder / "lmdb"), map_size=2 * count * IMAGE_LEN, sync=False)
    with database, (folder / "images").open("wb") as file:
        for index in range(count):
            image[0] = index % 256
            file.write(image.data)
            with database.begin(write=True) as writing:
                writing.put(index.to_bytes(4), image.data, append=True)
    cached(folder, count).warm(progress=False)


def epoch(folder: Path, count: int, way: str, workers: int, most: int) -> tuple[float, int]:
    """The milliseconds for each of `most` batches, and their checksum."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open() as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    words = Path("/proc/self/status").read_text().split()
    own = int(words[words.index("RssAnon:") + 1]) << 10
    # The first process of the benchmark has as much private memory as this one.
    limit = Path(os.environ["PEERS_MEMORY_LIMIT"])
    before = limit.read_text()
    limit.write_text(str(2 * own + count * IMAGE_LEN // 4 + ALLOWANCE))
    try:
        kind = pinhold.DataLoader if way == "pinhold" else torch.utils.data.DataLoader
        dataset: Any = cached(folder, count) if way == "pinhold" else Source(folder, count, way)
        forked = {"persistent_workers": True, "multiprocessing_context": "fork"}
        options = {"num_workers": workers, **(forked if workers else {})}
        # The loader's own generator gives another order with persistent workers than without.
        order = torch.Generator().manual_seed(1)
        sampler = torch.utils.data.RandomSampler(dataset, generator=order)
        loader: Any = kind(dataset, BATCH_SIZE, sampler=sampler, **options)
        sum(map(touch_every_page, islice(loader, min(most, len(loader) // 3))))
        order.manual_seed(2)
        began = time.perf_counter()
        checksum = sum(map(touch_every_page, islice(loader, most)))
        took = (time.perf_counter() - began) / most * 1000
        if way == "pinhold" and dataset.stats()["misses"]:
            raise RuntimeError("not all samples were cached")
        return took, checksum
    finally:
        limit.write_text(before)


def apart(work: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def best(folder: Path, count: int, ways: list[str], workers: tuple[int, ...]) -> tuple[str, int]:
    tries = [(way, each) for way in ways for each in workers]
    return min(tries, key=lambda side: apart(epoch, folder, count, *side, 16)[0])


def row(folder: Path, count: int, peer: str) -> dict[str, Any]:
    ours = best(folder, count, ["pinhold"], (0, 2))
    theirs = best(folder, count, [peer, f"{peer} random"], (2, 4))
    most = min(count // BATCH_SIZE, 256)
    turns = [
        [apart(epoch, folder, count, *it, most) for it in (ours, theirs)] for _ in range(TURNS)
    ]
    if len({checksum for turn in turns for _, checksum in turn}) > 1:
        raise RuntimeError("the sides gave different batches")
    times = [statistics.median(turn[side][0] for turn in turns) for side in (0, 1)]
    against = f"torch on {theirs[0]}; {theirs[1]} workers against pinhold's {ours[1]}"
    figure = {"result": times[1] / times[0], "ours": times[0], "theirs": times[1], "unit": "ms"}
    return {"measure": "speedup", "against": against, "at_least": 2, **figure}


def main() -> None:
    filters = sys.argv[1:] or [""]
    for scale, count in (("", 8192), ("ten-times/", 81920)):
        names = {f"python/disk/{scale}epoch/{peer}": peer for peer in ("memmap", "lmdb")}
        wanted = [name for name in names if any(each in name for each in filters)]
        with tempfile.TemporaryDirectory() as folder:
            for name in wanted:
                try:
                    if "PEERS_MEMORY_LIMIT" not in os.environ:
                        raise RuntimeError("it needs a memory cgroup, and so root")
                    if name == wanted[0]:
                        apart(write_files, Path(folder), count)
                    found = row(Path(folder), count, names[name])
                except Exception as error:
                    found = {"error": repr(error)}
                print(json.dumps({"name": name, **found}), flush=True)


if __name__ == "__main__":
    main()
