"""Stamps, which say how the dataset was made that stored a sample under a name.

A stamp follows the end of the sample's pickle, where an unpickler does not look. It is a hint for
the checks, and never decides by itself that a sample is right. docs/python.md gives its layout.
"""

import enum
import marshal
import os
import re
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any
from zlib import crc32

import numpy as np

from . import _tensors
from ._streams import namespace

# A stamp is the job's number, the checksum of paths, and those of settings. `samples.rs` finds it.
JOB_LEN = 4
PATHS_LEN = 4
GROUPS = 8
GROUP_LEN = 2
END = b"!"

# Bounds on the reading of one attribute, since a dataset may hold millions of objects.
MAX_OBJECTS = 5000
MAX_BYTES = 16 << 20
MAX_DEPTH = 12
# How many members stand for a longer list, and how many items for an array beyond MAX_BYTES.
MAX_MEMBERS = 500

NUMBERS = {type(None), bool, int, float, complex}
KNOWN_BY_REPR = (range, slice, enum.Enum, np.dtype, np.generic, re.Pattern)
# The objects of these packages hold what differs from run to run, and no sample depends on it.
PLUMBING = {"logging", "multiprocessing", "threading", "tempfile", "random", "pinhold"}

# The fingerprint of each dataset object when it was first wrapped, by its id. Later the object
# also holds what its loads have left, such as counters and open files.
_as_made: dict[int, bytes] = {}


def new_stamp(dataset: object) -> bytes:
    made = _as_made.get(id(dataset))
    if made is None:
        made = fingerprint(dataset)
        with suppress(TypeError):  # Lists and ranges have no weak references, and no such state.
            weakref.finalize(dataset, _as_made.pop, id(dataset), None)
            _as_made[id(dataset)] = made
    return os.urandom(JOB_LEN) + made + END


def without_job(stamp: bytes) -> bytes:
    """What the stamps of datasets that were made alike have in common."""
    return stamp[JOB_LEN:]


def other_settings(dataset: object, own: bytes, other: bytes) -> list[str]:
    """The attributes in whose groups two stamps differ. Paths alone do not count."""
    starts = range(JOB_LEN + PATHS_LEN, len(own) - len(END), GROUP_LEN)
    differs = [own[at : at + GROUP_LEN] != other[at : at + GROUP_LEN] for at in starts]
    names = [name for at, name in enumerate(_settings(dataset)) if differs[at % GROUPS]]
    return names or ["its attributes"] * any(differs)


def fingerprint(dataset: object) -> bytes:
    """Checksums of a dataset's attributes. Beyond GROUPS of them, several share a checksum."""
    paths, groups = 0, [0] * GROUPS
    for at, value in enumerate(_settings(dataset).values()):
        reading = _Reading(
            paths, groups[at % GROUPS], {id(dataset)} if namespace(dataset) else set()
        )
        # An odd object, or one that a thread is changing, makes the hint weaker and no more.
        with suppress(Exception):
            reading.add(value, 0, is_member=False)
        paths, groups[at % GROUPS] = reading.paths, reading.settings
    return paths.to_bytes(PATHS_LEN) + b"".join(each.to_bytes(4)[:GROUP_LEN] for each in groups)


def _settings(dataset: object) -> dict[str, object]:
    named = {str(name): value for name, value in namespace(dataset).items()}
    return dict(sorted(named.items())) or {"its items": dataset}


class _Reading:
    """The checksums of one attribute. Only the type of an unknown native object counts."""

    def __init__(self, paths: int, settings: int, seen: set[int]) -> None:
        self.paths, self.settings, self.seen = paths, settings, seen
        self.objects_left, self.bytes_left = MAX_OBJECTS, MAX_BYTES

    def note(self, data: Any) -> None:
        self.settings = crc32(data, self.settings)
        self.bytes_left -= len(data)

    def note_text(self, text: str) -> None:
        self.note(text[:MAX_BYTES].encode(errors="surrogatepass") + b"\0")

    def add(self, value: Any, depth: int, is_member: bool) -> None:
        kind = type(value)
        self.objects_left -= 1
        if kind in NUMBERS or issubclass(kind, KNOWN_BY_REPR):
            self.note_text(repr(value))
        elif issubclass(kind, os.PathLike) or (issubclass(kind, str) and "/" in value):
            self.paths = crc32(os.fsencode(value), self.paths)
            # The files in a list say which samples there are, wherever their folder is.
            self.note_text(os.path.basename(os.fsdecode(value)) if is_member else "/")
        elif issubclass(kind, str):
            self.note_text(value)
        elif issubclass(kind, bytes | bytearray):
            self.note(value[: max(self.bytes_left, MAX_MEMBERS)])
        elif id(value) not in self.seen and depth < MAX_DEPTH and self.objects_left > 0:
            self.seen.add(id(value))
            self.note_text(kind.__name__)
            for member in self.open(value):
                self.add(member, depth + 1, issubclass(kind, list | tuple))
            self.seen.remove(id(value))

    def open(self, value: Any) -> Iterable[object]:
        """Notes what an object holds itself, and gives the objects inside it."""
        kind, torch = type(value), sys.modules.get("torch")
        if issubclass(kind, list | tuple):
            self.note_text(str(len(value)))
            if 8 * len(value) < self.bytes_left and set(map(type, value)) <= NUMBERS:
                self.note(marshal.dumps(list(value), 2))
                return ()
            return list(value[:: len(value) // MAX_MEMBERS + 1])
        if issubclass(kind, set | frozenset):
            # Their order differs from run to run.
            return sorted((each for each in value if type(each) in (int, str)), key=repr)
        if issubclass(kind, dict):
            return [len(value), *_flat(islice(dict.items(value), MAX_MEMBERS))]
        if issubclass(kind, np.memmap):
            return value.filename, value.shape, value.dtype
        if issubclass(kind, np.ndarray):
            return value.shape, value.dtype, self.items_of(np.asarray(value))
        if torch and issubclass(kind, torch.Tensor) and _tensors.is_ordinary(value):
            return tuple(value.shape), str(value.dtype), _tensors.bytes_of(value)
        if kind is FunctionType:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__qualname__, value.__defaults__, value.__kwdefaults__, *cells
        if kind is MethodType:
            return value.__func__, value.__self__
        if kind is partial:
            return value.func, *value.args, value.keywords
        if issubclass(kind, type | ModuleType | BuiltinFunctionType):
            return (value.__name__,)
        if kind.__module__.partition(".")[0] in PLUMBING:
            return ()
        return _flat(namespace(value).items())

    def items_of(self, array: Any) -> object:
        if array.nbytes > self.bytes_left or array.dtype.kind not in "biufc":
            array = array.flat[:: array.size // MAX_MEMBERS + 1]
        return array.tobytes() if array.dtype.kind in "biufc" else array.tolist()


def _flat(items: Iterable[tuple[object, object]]) -> list[object]:
    return [each for item in items for each in item]
