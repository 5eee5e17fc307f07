"""A base class that becomes a subclass of torch's `Dataset` once the program has imported torch.

`Dataset` is no abstract base class with which another could be registered.
"""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any


class _First:
    """Python lets a class gain a base only if it keeps its first, and that is not `object`."""


if TYPE_CHECKING:
    from torch.utils.data import Dataset

    class DatasetOnceLoaded(Dataset[Any]):  # type: ignore[misc, unused-ignore]
        pass

else:

    class DatasetOnceLoaded(_First):
        pass


def join_torch() -> None:
    base = getattr(sys.modules.get("torch.utils.data"), "Dataset", None)
    if isinstance(base, type) and base not in DatasetOnceLoaded.__bases__:
        # A program's subclass that names `Dataset` before this class leaves no order for the two.
        with suppress(TypeError):
            DatasetOnceLoaded.__bases__ = (_First, base)


join_torch()
