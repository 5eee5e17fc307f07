"""A small training loop. As a program, it is one of two ranks of DDP: give a folder and a rank."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils import data

import pinhold

FEATURES = 200


class Points:
    def __init__(self):
        self.inputs = np.random.default_rng(0).random((96, FEATURES), np.float32)
        self.labels = self.inputs[:, :3].argmax(1).tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index], self.labels[index]


def linear():
    """Its dropout makes the losses depend on where the loader leaves torch's random stream."""
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(FEATURES, 3))


def losses(loader, split=tuple, wrap=lambda model: model):
    """The loss of each step of three epochs."""
    model, all_losses = wrap(linear()), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(3):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for inputs, labels in map(split, loader):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            all_losses.append(loss.item())
    assert len(set(all_losses)) >= 6
    return all_losses


def rank_of_ddp(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(f"{folder}/store", 2)
    distributed.init_process_group("gloo", store=store, rank=int(rank), world_size=2)

    def job(kind, dataset):
        loader = kind(dataset, 24, sampler=data.DistributedSampler(dataset), num_workers=1)
        return losses(loader, wrap=torch.nn.parallel.DistributedDataParallel)

    cached = pinhold.CachedDataset(Points(), pinhold.Arena("ddp", size="16MiB"), name="points")
    results = {"torch": job(data.DataLoader, Points()), "pinhold": job(pinhold.DataLoader, cached)}
    Path(folder, rank).write_text(json.dumps(results))
    distributed.destroy_process_group()


if __name__ == "__main__":
    rank_of_ddp(*sys.argv[1:])
