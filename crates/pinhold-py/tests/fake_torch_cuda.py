"""The few parts of `torch.cuda` that the loader uses, on the simulated driver.

A tensor "on the GPU" is a tensor in main memory with the attribute `gpu`. It holds nonsense until
somebody waits for the stream that copies it, and only then is a pinned source read.
"""

from contextlib import contextmanager

import torch

import fake_cuda
from pinhold._tensors import span

usual_to = torch.Tensor.to


class Stream:
    def __init__(self, device=None):
        self.device = torch.device("cuda", torch.device(device or "cuda").index or 0)
        self.handle, self.arriving = fake_cuda.make("cuStreamCreate", 1), []

    def synchronize(self):
        fake_cuda.call("cuStreamSynchronize", self.handle)
        for tensor, memory, size in self.arriving:
            fake_cuda.call("cuMemcpyDtoH_v2", tensor.data_ptr(), memory, size)
            fake_cuda.call("cuMemFree_v2", memory)
        self.arriving.clear()


streams, current_gpus = [], [0]
# The GPUs on which torch would have made a context.
started_gpus = set()


@contextmanager
def device(chosen):
    """Leaving it makes no context."""
    current_gpus.append(chosen.index)
    started_gpus.add(chosen.index)
    try:
        yield
    finally:
        current_gpus.pop()


@contextmanager
def stream(chosen):
    """torch leaves it through `cudaSetDevice`, which makes a context."""
    streams.append(chosen)
    try:
        yield
    finally:
        streams.pop()
        started_gpus.add(current_gpus[-1])


def to(tensor, target, non_blocking=False):
    if isinstance(target, torch.dtype) or torch.device(target).type != "cuda":
        return usual_to(tensor, target)
    moved = torch.empty_like(tensor).fill_(tensor.element_size())
    moved.gpu = torch.device(target).index
    source = tensor if moved.stride() == tensor.stride() else moved.clone().copy_(tensor)
    if size := span(source) * source.element_size():
        memory = fake_cuda.make("cuMemAlloc_v2", size)
        fake_cuda.call("cuMemcpyHtoDAsync_v2", memory, source.data_ptr(), size, streams[-1].handle)
        streams[-1].arriving.append((moved, memory, size))
    if not non_blocking:
        streams[-1].synchronize()
    return moved


def install():
    streams.append(Stream())
    torch.cuda.init, torch.cuda.Stream, torch.cuda.stream = fake_cuda.start, Stream, stream
    torch.cuda.current_stream = lambda device=None: streams[-1]
    torch.cuda.device, torch.cuda.current_device = device, lambda: current_gpus[-1]
    torch.Tensor.to = to
    torch.Tensor.record_stream = lambda tensor, user: setattr(tensor, "used_on", user)
