"""What the tests share. Workers that are spawned import this module too."""

import os
import pickle
import struct
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import numpy as np

PATIENCE = 120
COMMAND = [sys.executable, "-m", "pinhold"]


def python(script, *arguments):
    """Runs a script in a new interpreter that can import this module, and returns its output."""
    ended = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stderr
    return ended.stdout.strip()


def on_fake_cuda(test):
    """Runs a test in a new process, which has loaded the simulated driver."""

    def in_a_new_process(fake_cuda_folder):
        python(f"""
            import fake_cuda, {test.__module__} as tests
            fake_cuda.driver()
            tests.{test.__name__}.body()
        """)

    in_a_new_process.body = test
    return in_a_new_process


class Child:
    """A forked child that runs `work` once the parent has left the `with` block."""

    def __init__(self, work):
        self.work = work

    def __enter__(self):
        wait, self.go = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self.go)
                os.read(wait, 1)
                self.work()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        os.close(wait)

    def __exit__(self, *_):
        os.close(self.go)
        assert os.waitpid(self.pid, 0)[1] == 0


def mapping_of(address):
    """The permissions, the mapped file and the offset in that file at `address`."""
    with open("/proc/self/maps") as maps:
        for span, permissions, offset, _, _, *file in map(str.split, maps):
            start, end = (int(part, 16) for part in span.split("-"))
            if start <= address < end:
                return permissions, " ".join(file), address - start + int(offset, 16)
    raise LookupError(f"{address:#x} is not mapped")


def churn(arena):
    """Overwrites all the free space of an arena."""
    blocks = []
    for size in (1 << 20, 1 << 16, 1 << 12):
        try:
            while True:
                blocks.append(arena.alloc(size))
                np.frombuffer(blocks[-1], np.uint8)[:] = 0xEE
        except MemoryError:
            pass


class Samples:
    """Sample i is an array of `base + i`, and the label i. Every load is noted in `log`."""

    def __init__(self, log, count=20, base=0, size=100):
        self.log, self.count, self.base, self.size = Path(log), count, base, size
        self.log.touch()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        index = range(self.count)[index]
        with self.log.open("a") as log:
            print(index, file=log)
        return np.full(self.size, self.base + index, np.float32), index

    def loads(self):
        """The indexes that any process has loaded since the last call."""
        loads = [int(line) for line in self.log.read_text().split()]
        self.log.write_text("")
        return loads


class Made:
    """Sample i is `make(i)`."""

    def __init__(self, make, count=100):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


class Batched(Made):
    def __getitems__(self, indexes):
        return [self[index] for index in indexes]


def firsts(dataset):
    return [int(dataset[index][0][0]) for index in range(len(dataset))]


def frame(kind, *parts):
    """A stored value, as docs/python.md describes it."""
    stored = struct.pack(
        f"<8sHHI{len(parts)}Q", b"\x93pinhold", 1, kind, len(parts), *map(len, parts)
    )
    for index, part in enumerate(parts):
        stored += bytes(-len(stored) % 64 if index else 0) + part
    return stored


def stored_call(name, *arguments):
    """A pickle that calls a member of the package's `Reader`."""
    member = b"\x80\x04cpinhold._values\nReader.%b\n" % name.encode()
    return member + pickle.dumps(arguments, 2)[2:-1] + b"R."


def command(verb, *arguments, given=b""):
    """Runs `pinhold arena VERB test ...`."""
    arguments = [*COMMAND, "arena", verb, "test", *arguments]
    return subprocess.check_output(arguments, input=given, timeout=PATIENCE)
