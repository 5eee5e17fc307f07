"""A distributed sampler that keeps each sample on one node."""

import os
import socket
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed
from torch.utils.data import DistributedSampler


class NodeSampler(DistributedSampler[int]):  # type: ignore[misc]
    """torch's `DistributedSampler`, but a sample goes to the same node in every epoch.

    So each node caches only its own share. The shares are drawn once, from `seed`. Each epoch
    shuffles a share among the ranks of its node, so call `set_epoch` as usual.

    Args:
        nodes: A label for each rank. Ranks with equal labels share an arena. By default the ranks
            exchange torchrun's `GROUP_RANK`, or else their host names, so all of them must make
            the sampler at the same point.
    """

    __module__ = "pinhold"

    def __init__(
        self,
        dataset: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        nodes: Sequence[Hashable] | None = None,
    ) -> None:
        if nodes is None:
            nodes = _exchange_nodes()
        if num_replicas is None:
            num_replicas = len(nodes)
        if len(nodes) != num_replicas:
            raise ValueError(
                f"cannot place {num_replicas} replicas on the nodes of {len(nodes)} ranks: give "
                "nodes= with one label for each replica."
            )
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self.nodes = list(nodes)

    def __iter__(self) -> Iterator[int]:
        ranks = [rank for rank, node in enumerate(self.nodes) if node == self.nodes[self.rank]]
        everything = self._order(len(self.dataset), self.seed)
        owners = torch.arange(len(everything)) % self.num_replicas
        share = everything[torch.isin(owners, torch.tensor(ranks))]
        # With fewer samples than ranks, a node may have none of its own to pad with.
        if not len(share):
            share = everything
        # Nodes shuffle differently, or their batches would meet in the same way in each epoch.
        seed = self.seed + 1 + self.epoch * self.num_replicas + ranks[0]
        share = share[self._order(len(share), seed)]
        places = torch.arange(self.num_samples) * len(ranks) + ranks.index(self.rank)
        indexes: list[int] = share[places % max(len(share), 1)].tolist()
        return iter(indexes)

    def _order(self, count: int, seed: int) -> Any:
        if not self.shuffle:
            return torch.arange(count)
        return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _exchange_nodes() -> list[Hashable]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        raise RuntimeError(
            "cannot tell which ranks share a node: call torch.distributed.init_process_group "
            "first, or give nodes= and rank=."
        )
    nodes: list[Hashable] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(nodes, (socket.gethostname(), os.environ.get("GROUP_RANK")))
    return nodes
