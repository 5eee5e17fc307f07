"""A program for a container with 64 MiB of /dev/shm. Each of its batches is larger than that."""

import shutil

import torch
from torch.utils import data

import pinhold
from batches import Pictures, Tagged, is_whole

BATCH = 500


def tagged(samples):
    return data.default_collate([(torch.from_numpy(x).as_subclass(Tagged), y) for x, y in samples])


def main():
    if shutil.disk_usage("/dev/shm").total > 64 << 20:
        print("SKIPPED the loader with a small /dev/shm: it is not small here")
        return
    pictures = Pictures(3 * BATCH)
    cached = pinhold.CachedDataset(pictures, pinhold.Arena(size="240MiB"))
    for dataset, collate_fn in [(pictures, tagged), (cached, None), (cached, None)]:
        kept = list(pinhold.DataLoader(dataset, BATCH, num_workers=1, collate_fn=collate_fn))
        assert len(kept) == 3 and all(map(is_whole, kept))
        assert kept[0][0].numel() > 64 << 20


if __name__ == "__main__":
    main()
