"""Checks the Python package on a GPU, and prints the rows that need torch.

Its argument is a file with what `cuda_rows` has printed.
"""

import re
import statistics
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import data

import pinhold

GPU = "cuda:0"
IMAGES, SHAPE, BATCH, WORKERS = 2048, (3, 224, 224), 64, 2
PAIRS = 7
# As in cuda_rows.c.
BUFFER_LEN = 64 << 10


class Images:
    def __init__(self) -> None:
        self.images = np.random.default_rng(0).integers(0, 256, (IMAGES, *SHAPE), np.uint8)

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return torch.from_numpy(self.images[index]), index


def keep_busy() -> None:
    """Queues work on the current stream, so that what follows there starts late."""
    matrix = torch.ones(2048, 2048, device=GPU)
    for _ in range(8):
        matrix @ matrix


def check_every_byte(name: str, dataset: Images, batches: Iterable[Any]) -> None:
    """Each batch is read late and dropped at once, so memory that is used again too early shows."""
    copies = []
    for images, labels in batches:
        keep_busy()
        copies.append((images.clone(), labels.clone()))
    torch.cuda.synchronize()
    assert sorted(int(each) for _, labels in copies for each in labels.cpu()) == [*range(IMAGES)]
    for images, labels in copies:
        assert np.array_equal(images.cpu().numpy(), dataset.images[labels.cpu().numpy()]), name
    print(f"ok: {name}")


def in_an_object(samples: Any) -> Any:
    images, labels = data.default_collate(samples)
    return images, types.SimpleNamespace(batch=(images, labels))


def by_the_caller(batches: Iterable[Any]) -> Iterable[Any]:
    for batch in batches:
        keep_busy()
        yield [each.to(GPU, non_blocking=True) for each in batch]


def check_loaders(dataset: Images) -> None:
    def loader(workers: int, **options: Any) -> Any:
        return pinhold.DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, **options)

    for workers in (0, WORKERS):
        check_every_byte(f"device=, {workers} workers", dataset, loader(workers, device=GPU))
    unmoved = (each.batch for _, each in loader(WORKERS, device=GPU, collate_fn=in_an_object))
    with torch.cuda.stream(torch.cuda.Stream()):
        check_every_byte("what device= does not move", dataset, by_the_caller(unmoved))
        check_every_byte("pin_memory=", dataset, by_the_caller(loader(WORKERS, pin_memory=True)))


def check_an_arena(dataset: Images) -> None:
    with pinhold.Arena(size="64MiB") as arena:
        arena["images"] = expected = dataset.images[:BATCH]
        block = torch.frombuffer(arena.alloc(expected.nbytes), dtype=torch.uint8)
        block.numpy()[:] = expected.ravel()
        assert not block.is_pinned()
        with warnings.catch_warnings(record=True) as shortfalls:
            warnings.simplefilter("always")
            arena.pin(device=GPU)
        for each in shortfalls:
            print(f"SKIPPED {each.message}")
        for tensor in [block] if shortfalls else [block, arena_value(arena)]:
            assert tensor.is_pinned()
            moved = tensor.to(GPU, non_blocking=True)
            torch.cuda.synchronize()
            assert moved.cpu().numpy().tobytes() == expected.tobytes()
    assert not block.is_pinned()
    print("ok: Arena.pin")


def arena_value(arena: pinhold.Arena) -> Any:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only.
        return torch.from_numpy(arena["images"])


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def pool_row(rows: str) -> None:
    """A tensor of 0 bytes takes no memory, so the difference leaves out Python and the tensor."""
    count = 100_000

    def allocate(size: int) -> None:
        for _ in range(count):
            torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def excess() -> float:
        return seconds(lambda: allocate(BUFFER_LEN)) - seconds(lambda: allocate(0))

    ours = float(re.findall(r"([0-9.]+) ns", rows)[0])
    theirs = statistics.median(excess() for _ in range(PAIRS)) / count * 1e9
    print(f"A pool's get and drop, against torch's pinned allocator: {theirs / ours:.1f}x")
    print(
        f"  {ours:.1f} ns against {theirs:.1f} ns more than for an empty tensor; the target is 5x"
    )


def loader_row(dataset: Images) -> None:
    options = {"shuffle": True, "num_workers": WORKERS, "persistent_workers": True}
    ours: Any = pinhold.DataLoader(dataset, BATCH, device=GPU, **options)
    theirs = data.DataLoader(dataset, BATCH, pin_memory=True, **options)

    def rate(loader: Any) -> float:
        def epochs() -> None:
            for _ in range(4):
                for batch in loader:
                    for each in batch:
                        each.to(GPU, non_blocking=True)

        return 4 * len(loader) / seconds(epochs)

    # The first pair starts the workers.
    pairs = [(rate(ours), rate(theirs)) for _ in range(PAIRS + 1)][1:]
    ratio = statistics.median(one / other for one, other in pairs)
    one, other = map(statistics.median, zip(*pairs, strict=True))
    print(f"Batches that reach the GPU, against torch's loader with pin_memory=True: {ratio:.2f}x")
    print(f"  {one:.0f} against {other:.0f} a second, with {WORKERS} workers; the target is 3x")


def main() -> None:
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(GPU)}")
    # A loader that could not pin would still be right, and must not pass for one that did.
    warnings.filterwarnings("error", "pinhold", RuntimeWarning)
    dataset = Images()
    check_loaders(dataset)
    check_an_arena(dataset)
    pool_row(Path(sys.argv[1]).read_text())
    loader_row(dataset)


if __name__ == "__main__":
    main()
