"""The simulated CUDA driver, as a program would call it. Only a new process may load it."""

import ctypes
import os
import subprocess
from functools import cache
from pathlib import Path

FOLDER = "FAKE_CUDA_FOLDER"


def build(folder):
    script = Path(__file__).parents[2] / "pinhold-testkit/gpu/build.sh"
    subprocess.run(["sh", script, folder], check=True)


@cache
def driver():
    """pinhold finds the library by its name once it is loaded."""
    library = ctypes.CDLL(f"{os.environ[FOLDER]}/libcuda.so.1")
    library.fake_cuda.restype = ctypes.POINTER(ctypes.c_long)
    return library


def knob(name):
    return driver().fake_cuda(name.encode()).contents


def count(name):
    return knob(name).value


@cache
def start():
    assert driver().cuInit(0) == 0
    call("cuCtxPushCurrent_v2", make("cuDevicePrimaryCtxRetain", 0, started=True), started=True)


def call(name, *arguments, started=False):
    started or start()
    assert getattr(driver(), name)(*map(ctypes.c_size_t, arguments)) == 0, name


def make(name, argument, started=False):
    made = ctypes.c_size_t()
    call(name, ctypes.addressof(made), argument, started=started)
    return made.value


def copies_pinned(address, size):
    """Whether these bytes go to the GPU straight from pinned memory. They must arrive."""
    before, device = count("PINNED_BYTES_COPIED"), make("cuMemAlloc_v2", size)
    arrived = ctypes.create_string_buffer(size)
    call("cuMemcpyHtoD_v2", device, address, size)
    call("cuMemcpyDtoH_v2", ctypes.addressof(arrived), device, size)
    assert arrived.raw == ctypes.string_at(address, size)
    return count("PINNED_BYTES_COPIED") - before == size
