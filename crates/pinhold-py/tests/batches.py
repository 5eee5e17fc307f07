"""What the loader's tests share: datasets of nested samples, and exact comparison of batches."""

import collections
import random
import traceback
import types
from contextlib import contextmanager

import numpy as np
import pytest
import torch

Pair = collections.namedtuple("Pair", "left right")


class Tagged(torch.Tensor):
    pass


class Record(dict):
    pass


DTYPES = ["uint8", "int16", "int64", "float16", "float32", "float64", "bool", "complex64"]
# A batch of the last ones is too large to travel inside a pickle, or to be copied on arrival.
SHAPES = [
    (),
    (1,),
    (5,),
    (0, 3),
    (1, 4, 4),
    (3, 1, 1),
    (3, 4, 5),
    (2, 3, 2, 2),
    (3, 40, 50),
    (300, 300),
]
LAYOUTS = {
    "dense": lambda array: array,
    "transposed": lambda array: np.ascontiguousarray(array.T).T if array.ndim else array,
    "channels last": lambda array: (
        np.moveaxis(np.moveaxis(array, 0, -1).copy(), -1, 0) if array.ndim else array
    ),
    "gaps": lambda array: np.stack([array, array], -1)[..., 0],
}
SCALARS = {
    "int": lambda random: int(random.integers(3)),
    "float": lambda random: float(random.random()),
    "bool": lambda random: bool(random.integers(2)),
    "str": lambda random: str(random.integers(1000)),
    "bytes": lambda random: random.bytes(3),
    "numpy": lambda random: np.float32(random.random()),
}
ARRAYS = {
    "array": lambda array: array,
    "tensor": torch.from_numpy,
    "bfloat16": lambda array: torch.from_numpy(array.real).to(torch.bfloat16),
    "subclass": lambda array: torch.from_numpy(array).as_subclass(Tagged),
}
CONTAINERS = {
    "tuple": tuple,
    "list": list,
    "dict": lambda items: {f"key{at}": item for at, item in enumerate(items)},
    "namedtuple": lambda items: Pair(items[0], items[1:]),
    "ordered": lambda items: collections.OrderedDict(enumerate(items)),
    "dict subclass": lambda items: Record(enumerate(items)),
}


def draw_form(chance, depth=2):
    """What every sample of one dataset looks like."""
    if depth and chance.random() < 0.7:
        [container] = chance.choices(list(CONTAINERS), [4, 4, 4, 4, 1, 1])
        return container, [draw_form(chance, depth - 1) for _ in range(chance.randint(1, 3))]
    if chance.random() < 0.3:
        return chance.choice(list(SCALARS)), None
    [kind] = chance.choices(list(ARRAYS), [6, 6, 1, 1])
    [layout] = chance.choices(list(LAYOUTS), [3, 1, 1, 1])
    return kind, (chance.choice(DTYPES), chance.choice(SHAPES), layout)


def sample_of(form, values):
    kind, details = form
    if kind in CONTAINERS:
        return CONTAINERS[kind]([sample_of(each, values) for each in details])
    if kind in SCALARS:
        return SCALARS[kind](values)
    dtype, shape, layout = details
    return ARRAYS[kind](LAYOUTS[layout](np.asarray(values.integers(0, 99, shape)).astype(dtype)))


class Nested:
    def __init__(self, form, count):
        self.form, self.count = form, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample_of(self.form, np.random.default_rng(int(index)))


class Pictures:
    """Sample i is an image full of `i % 256`, and the label i."""

    def __init__(self, count=24, shape=(3, 224, 224)):
        self.count, self.shape = count, shape

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(self.shape, index % 256, np.uint8), index


def is_whole(batch):
    """Whether a batch of `Pictures` has the images of its labels."""
    images, labels = (each.numpy() for each in batch)
    return all((image == label % 256).all() for image, label in zip(images, labels, strict=True))


def described(value):
    """All that a caller can see of a batch, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        plain = value.detach().as_subclass(torch.Tensor)
        items = plain.float() if value.dtype == torch.bfloat16 else plain.clone()
        layout = value.dtype, tuple(value.shape), value.stride(), value.requires_grad
        return type(value), *layout, hash(items.numpy().tobytes())
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.strides, hash(value.tobytes())
    if isinstance(value, types.SimpleNamespace):
        return type(value), described(vars(value))
    if isinstance(value, dict):
        return type(value), [(key, described(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [described(each) for each in value]
    return type(value), value


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draws():
    """The next number of each global stream."""
    return random.random(), np.random.random(), torch.rand(()).item()


@contextmanager
def fails(kind, match=None):
    """torch's errors hold their iterator in a cycle, and collecting that takes 5 s a worker."""
    with pytest.raises(kind, match=match) as caught:
        yield
    traceback.clear_frames(caught.tb)
