"""Shared-memory arenas, and a dataset cache that all processes on a machine share."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._arena import Arena
from ._dataset import CachedDataset
from ._native import Block, __version__

__all__ = ["Arena", "Block", "CachedDataset", "__version__"]

# These need torch, so they are imported when they are first used, and `import *` leaves them out.
_WITH_TORCH = {"Collate": "._collate", "DataLoader": "._loader", "NodeSampler": "._sampler"}

if _TYPE_CHECKING:
    from ._collate import Collate as Collate
    from ._loader import DataLoader as DataLoader
    from ._sampler import NodeSampler as NodeSampler
else:

    def __getattr__(name: str) -> object:
        if name not in _WITH_TORCH:
            raise AttributeError(f"module 'pinhold' has no attribute {name!r}")
        return getattr(_import_module(_WITH_TORCH[name], __name__), name)
