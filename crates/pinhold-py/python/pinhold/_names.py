"""The keys of a dataset's samples. They are stored, and docs/python.md describes them."""

import hashlib
import os
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import numpy as np

from ._native import Store, census

NAMED_PREFIX = b"py1.dataset:"
MAX_NAME_LEN = 200


def prefix_of(name: object) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"cannot use a name of type {type(name).__name__}: give a str.")
    encoded = os.fsencode(name)
    if not 0 < len(encoded) <= MAX_NAME_LEN:
        raise ValueError(f"cannot use a name of {len(encoded)} bytes: give 1 to {MAX_NAME_LEN}.")
    return NAMED_PREFIX + quote(encoded, safe="").encode() + b"/"


def key_of(prefix: bytes | None, index: Any) -> bytes | None:
    """A sample's key. Slices, lists and masks have none, and are not cached."""
    if prefix is None:
        return None
    if getattr(index, "ndim", None) == 0 and not isinstance(index, np.datetime64 | np.timedelta64):
        index = index.item()
    # What -1 means is the dataset's business, so it is cached apart from the last index.
    if type(index) is int:
        return b"%b%d" % (prefix, index)
    if type(index) in (str, bytes):
        return prefix + b"#" + hashlib.sha256(ascii(index).encode()).hexdigest().encode()
    return None


def datasets(arena: Store, weighs: bool) -> dict[str, tuple[int, int]]:
    """The count of samples under each name and, with `weighs`, their bytes."""
    groups = census(arena, NAMED_PREFIX, weighs)
    return {os.fsdecode(unquote_to_bytes(name)): sizes for name, sizes in groups.items()}
