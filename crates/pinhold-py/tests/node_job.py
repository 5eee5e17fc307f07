"""One rank of a job under torchrun. It writes what it was given to the folder that it is told."""

import json
import os
import sys
from pathlib import Path

import torch.distributed
from torch.utils.data import DataLoader, DistributedSampler

import pinhold

torch.distributed.init_process_group("gloo")
arena = pinhold.Arena(f"node{os.environ['GROUP_RANK']}", size="4MiB")
cached = pinhold.CachedDataset(range(102), arena, name="numbers")
ours, theirs = pinhold.NodeSampler(cached, seed=3), DistributedSampler(cached, seed=3)
report = {"ours": [], "theirs": []}
for epoch in range(3):
    ours.set_epoch(epoch)
    theirs.set_epoch(epoch)
    report["ours"].append(torch.cat(list(DataLoader(cached, 8, sampler=ours))).tolist())
    report["theirs"].append(list(theirs))
    torch.distributed.barrier()
    if epoch == 0:
        first_misses = cached.stats()["misses"]
report["later_misses"] = cached.stats()["misses"] - first_misses
Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
torch.distributed.destroy_process_group()
