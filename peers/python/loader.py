"""The loader's rows of the benchmark. It takes filters, and prints a line of JSON for each row.

Each side has a process of its own, so that its memory can be told from the other's.
"""

import json
import multiprocessing
import os
import stat
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import pinhold

Row = dict[str, Any]

IMAGES, IMAGE_SHAPE = 4096, (3, 224, 224)
TEXTS, TEXT_LEN = 65536, 128
PHOTOS, PHOTO_SIZE = 512, (500, 375)
PAGE = 4096
SECONDS = 5
# After their last work, torch's OpenMP threads spin for 0.2 s, on a core that the other side needs.
REST = 0.25


def write_files(folder: Path) -> None:
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (IMAGES, *IMAGE_SHAPE), np.uint8)
    np.save(folder / "images.npy", images)
    for name in ("input_ids", "attention_mask"):
        np.save(folder / f"{name}.npy", random.integers(0, 50000, (TEXTS, TEXT_LEN)))
    with lmdb.open(str(folder), map_size=2 * images.nbytes) as database:  # noqa: SIM117
        with database.begin(write=True) as writing:
            for index, image in enumerate(images):
                writing.put(index.to_bytes(4), image.data, append=True)
    # Detail at two scales, which gives files of about the size of ImageNet's.
    for index in range(PHOTOS):
        coarse = Image.fromarray(random.integers(16, 240, (30, 40, 3), np.uint8)).resize(PHOTO_SIZE)
        grain = random.integers(-16, 16, (*PHOTO_SIZE[::-1], 1))
        pixels = (np.asarray(coarse) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg", quality=92)
    os.sync()


def mapped(path: Path) -> Any:
    """As a plain array, which is quicker to index than a memmap."""
    return np.asarray(np.load(path, mmap_mode="c"))


class Images:
    """An index may also be a list, which gives a whole batch."""

    arena_size = "616MiB"

    def __init__(self, folder: Path) -> None:
        self.images = mapped(folder / "images.npy")
        self.labels = np.arange(IMAGES) % 1000

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: Any) -> Any:
        label = index % 1000 if isinstance(index, int) else self.labels[index]
        return torch.from_numpy(self.images[index]), label


class Texts:
    arena_size = "176MiB"

    def __init__(self, folder: Path) -> None:
        self.ids, self.mask = (
            mapped(folder / "input_ids.npy"),
            mapped(folder / "attention_mask.npy"),
        )

    def __len__(self) -> int:
        return TEXTS

    def __getitem__(self, index: Any) -> Any:
        ids, mask = torch.from_numpy(self.ids[index]), torch.from_numpy(self.mask[index])
        return {"input_ids": ids, "attention_mask": mask}


class Photos:
    arena_size = "80MiB"

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __len__(self) -> int:
        return PHOTOS

    def __getitem__(self, index: int) -> Any:
        with Image.open(self.folder / f"{index}.jpg") as photo:
            scaled = photo.resize(IMAGE_SHAPE[1:], Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(scaled)), index % 1000


class LmdbImages:
    """Reads without a copy or a lock, in one transaction."""

    def __init__(self, folder: Path) -> None:
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        self.folder = folder
        self.reading: Any = None

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> Any:
        if self.reading is None:
            database = lmdb.open(str(self.folder), readonly=True, lock=False)
            self.reading = database.begin(buffers=True)
        image = torch.frombuffer(self.reading.get(index.to_bytes(4)), dtype=torch.uint8)
        return image.view(IMAGE_SHAPE), index % 1000


def touch_every_page(batch: Any) -> int:
    tensors = batch.values() if isinstance(batch, dict) else batch
    return sum(int(each.view(-1)[:: PAGE // each.element_size()].sum()) for each in tensors)


def read_every_byte(batch: Any) -> int:
    return sum(int(each.view(-1).view(torch.int64).sum()) for each in batch)


@dataclass
class Side:
    """`way` is "torch" or "pinhold", perhaps followed by "cached" or "by batches"."""

    way: str
    data: Callable[[Path], Any]
    workers: tuple[int, ...]
    consume: Callable[[Any], int] = touch_every_page

    def loaders(self, folder: Path, batch_size: int, order: Any) -> Iterator[Any]:
        dataset = self.data(folder)
        if self.way.endswith("cached"):
            dataset = pinhold.CachedDataset(dataset, pinhold.Arena(size=dataset.arena_size))
        sampler = RandomSampler(dataset, generator=order)
        options = {"sampler": sampler, "batch_size": batch_size}
        if self.way == "torch by batches":
            options = {"sampler": BatchSampler(sampler, batch_size, False), "batch_size": None}
        kind = pinhold.DataLoader if self.way.startswith("pinhold") else DataLoader
        for count in sorted(self.workers, reverse=True):
            forked = {"persistent_workers": True, "multiprocessing_context": "fork"}
            yield kind(dataset, num_workers=count, **options, **(forked if count else {}))


def memory(data: Path | None) -> float:
    """The MiB of this process and its workers: what is private, and the whole of each file that
    they have open in shared memory or in the folder `data`."""
    private, files = 0, {}
    for process in [os.getpid(), *(child.pid for child in multiprocessing.active_children())]:
        words = Path(f"/proc/{process}/smaps_rollup").read_text().split()
        private += int(words[words.index("Pss_Anon:") + 1]) << 10
        for link in Path(f"/proc/{process}/fd").iterdir():
            with suppress(FileNotFoundError):
                target, file = os.readlink(link), link.stat()
                is_counted = target.startswith(("/memfd:", "/dev/shm/", f"{data}/"))
                if is_counted and stat.S_ISREG(file.st_mode):
                    files[file.st_dev, file.st_ino] = file.st_blocks * 512
    return (private + sum(files.values())) / 2**20


def serve(side: Side, folder: Path, batch_size: int, is_first: bool, parent: Connection) -> None:
    """Chooses the best number of workers, and then runs an epoch for each seed that it gets.

    With `is_first`, each epoch is the first of a new loader over a new dataset.
    """
    order = torch.Generator()

    def epoch(loader: Any, seed: int) -> tuple[float, int]:
        order.manual_seed(seed)
        began = time.perf_counter()
        checksum = sum(map(side.consume, loader))
        return (time.perf_counter() - began) / len(loader) * 1000, checksum

    def settled_time(loader: Any) -> float:
        return statistics.median([epoch(loader, seed)[0] for seed in range(5)][2:])

    loaders = partial(side.loaders, folder, batch_size, order)
    loader = next(loaders()) if is_first else min(loaders(), key=settled_time)
    parent.send(loader.num_workers)
    while (seed := parent.recv()) is not None:
        if is_first:
            loader = next(loaders())
        outcome = epoch(loader, seed)
        if side.way.endswith("cached") and len(loader.dataset.arena) != len(loader.dataset):
            raise RuntimeError("not all samples were cached")
        parent.send(outcome)
    # A full cache never reads the files, so they need not stay in the page cache.
    data = None if side.way.endswith("cached") and not is_first else folder
    parent.send(max(memory(data) for at, _ in enumerate(loader) if at % 4 == 0))


@dataclass
class Case:
    ours: Side
    theirs: Side
    batch_size: int
    against: str
    target: float | None = None
    # First epochs are measured as a cost, and later ones as a speedup.
    is_first: bool = False

    def rows(self, name: str, folder: Path) -> list[Row]:
        spawn, pipes, processes, workers = multiprocessing.get_context("spawn"), [], [], []
        try:
            for side in (self.ours, self.theirs):
                pipe, far = spawn.Pipe()
                arguments = side, folder, self.batch_size, self.is_first, far
                process = spawn.Process(target=serve, args=arguments)
                process.start()
                far.close()
                pipes.append(pipe)
                processes.append(process)
                workers.append(pipe.recv())
            pairs = take_turns(pipes)
            ours, theirs = (ask(pipe, None) for pipe in pipes)
        finally:
            for pipe, process in zip(pipes, processes, strict=True):
                pipe.close()
                process.join()
        against = f"{self.against}; {workers[1]} workers against pinhold's {workers[0]}"
        speedup = statistics.median(theirs / ours for ours, theirs in pairs)
        speed = {
            "name": name,
            "measure": "cost" if self.is_first else "speedup",
            "result": 1 / speedup if self.is_first else speedup,
            "ours": statistics.median(ours for ours, _ in pairs),
            "theirs": statistics.median(theirs for _, theirs in pairs),
            "unit": "ms",
            "against": against,
            "pairs": len(pairs),
        }
        bound = "at_most" if self.is_first else "at_least"
        target = {} if self.target is None else {bound: self.target}
        sizes = {"result": ours - theirs, "ours": ours, "theirs": theirs, "unit": "MiB"}
        size = {"name": f"{name}/memory", "measure": "excess", "against": "the same", **sizes}
        return [speed | target, size]


def ask(pipe: Connection, seed: int | None) -> Any:
    time.sleep(REST)
    pipe.send(seed)
    return pipe.recv()


def take_turns(pipes: list[Connection]) -> list[tuple[float, float]]:
    """The two sides' times for a batch, in one epoch after another."""
    pairs: list[tuple[float, float]] = []
    end = time.monotonic() + SECONDS
    while time.monotonic() < end or len(pairs) < 5:
        (ours, our_sum), (theirs, their_sum) = (ask(pipe, len(pairs)) for pipe in pipes)
        if our_sum != their_sum:
            raise RuntimeError("the sides gave different batches")
        pairs.append((ours, theirs))
    return pairs


def first_epoch(
    way: str, data: Any, workers: tuple[int], batch_size: int, target: float | None
) -> Case:
    ours, theirs = Side(f"{way} cached", data, workers), Side(way, data, workers)
    return Case(ours, theirs, batch_size, "the same loader with no cache", target, is_first=True)


def every_byte(workers: tuple[int], against: str) -> Case:
    """This consumer also pays for the bytes that the loader has not left in the CPU's caches."""
    ours, theirs = (
        Side(way, Images, workers, read_every_byte) for way in ("pinhold cached", "torch")
    )
    return Case(ours, theirs, 64, against)


def cases() -> dict[str, Case]:
    two, none, best = (2,), (0,), (0, 2)
    memmap = f"torch {torch.__version__} on a memmap"
    whole = f"{memmap} that is indexed by whole batches"
    database = f"torch {torch.__version__} on lmdb {lmdb.__version__}"
    images, texts = Side("pinhold cached", Images, best), Side("pinhold cached", Texts, best)
    return {
        "images-64/two-workers": Case(
            Side("pinhold cached", Images, two), Side("torch", Images, two), 64, memmap, 6
        ),
        "images-64/no-workers": Case(images, Side("torch", Images, none), 64, memmap, 1),
        "images-64/every-byte/two-workers": every_byte(two, memmap),
        "images-64/every-byte/no-workers": every_byte(none, memmap),
        "images-64/lmdb": Case(images, Side("torch", LmdbImages, best), 64, database),
        "images-256/memmap": Case(images, Side("torch", Images, best), 256, memmap, 3),
        "images-256/lmdb": Case(images, Side("torch", LmdbImages, best), 256, database),
        "images-256/by-batches": Case(images, Side("torch by batches", Images, best), 256, whole),
        "tokens-256/memmap": Case(texts, Side("torch", Texts, best), 256, memmap, 4),
        "tokens-256/by-batches": Case(texts, Side("torch by batches", Texts, best), 256, whole),
        "uncached-64/two-workers": Case(
            Side("pinhold", Images, two), Side("torch", Images, two), 64, memmap, 3
        ),
        "first-epoch/tokens-256": first_epoch("pinhold", Texts, none, 256, 2),
        "first-epoch/jpeg-64": first_epoch("pinhold", Photos, two, 64, 1.1),
        "first-epoch/torchs-loader/tokens-256": first_epoch("torch", Texts, none, 256, None),
        "first-epoch/torchs-loader/jpeg-64": first_epoch("torch", Photos, two, 64, None),
    }


def main() -> None:
    named = {f"python/loader/{name}": case for name, case in cases().items()}
    filters = sys.argv[1:] or [""]
    wanted = [name for name in named if any(each in f"{name}/memory" for each in filters)]
    if not wanted:
        return
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder))
        for name in wanted:
            try:
                rows = named[name].rows(name, Path(folder))
            except Exception as error:
                rows = [{"name": name, "error": repr(error)}]
            for row in rows:
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
