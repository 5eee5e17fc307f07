"""Training jobs and a writer on one arena with a disk, which are killed at random."""

import itertools
import multiprocessing
import os
import random
import signal
import time
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import pinhold
from batches import Pictures, is_whole
from support import PATIENCE, command

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

SECONDS = float(os.environ.get("SOAK_SECONDS", "6"))
SEED = int(os.environ.get("SOAK_SEED", "1"))
COUNT = 1024
FORK = multiprocessing.get_context("fork")


def pictures(arena):
    return pinhold.CachedDataset(Pictures(COUNT, (3, 128, 128)), arena, name="pictures")


def train(workers):
    loader = pinhold.DataLoader(pictures(pinhold.Arena("test")), 8, True, num_workers=workers)
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        assert is_whole(batch)
        yield


def write(seed):
    arena, chance = pinhold.Arena("test"), random.Random(seed)
    while True:
        key, length = chance.randrange(64), chance.randrange(1, 40_000)
        old = arena.get(key)
        assert old is None or (old == key + len(old)).all()
        arena[key] = np.full(length, key + length)
        arena.pop(chance.randrange(64), None)
        if chance.random() < 0.01:
            chance.choice([arena.flush, arena.compact])()
        yield


class Job:
    """A process with a group of its own, which counts its steps and notes why it failed."""

    def __init__(self, steps, errors):
        self.count = FORK.Value("q", lock=False)
        self.is_hit = FORK.Value("b", lock=False)
        self.process = FORK.Process(target=self.run, args=(steps, errors))
        self.process.start()
        os.setpgid(self.process.pid, self.process.pid)

    def run(self, steps, errors):
        os.setpgid(0, 0)
        try:
            for _ in steps:
                self.count.value += 1
        except Exception as error:
            # torch reports a killed worker in words. If the worker was passing a descriptor, it
            # may fail to reach it, or get no answer, as with its own batches.
            is_lost = "worker (pid" in str(error) or isinstance(error, ConnectionError | EOFError)
            if not (is_lost and self.is_hit.value):
                with errors.open("a") as file:
                    traceback.print_exc(file=file)

    def kill_a_worker(self):
        pid = self.process.pid
        with suppress(OSError):
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[:1]:
                self.is_hit.value = True
                os.kill(int(child), signal.SIGKILL)

    def kill(self):
        self.is_hit.value = True
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        assert self.process.exitcode in (0, -signal.SIGKILL)
        return self.count.value


def create(disk):
    """The disk stays busy until the last killed worker has ended."""
    end = time.monotonic() + PATIENCE
    while True:
        try:
            return pinhold.Arena("test", size="24MiB", disk=disk, disk_size="96MiB")
        except OSError as error:
            assert "Open or remove that" in str(error) and time.monotonic() < end, error
            time.sleep(0.01)


def test_jobs_that_are_killed_at_random_get_no_wrong_byte(tmp_path):
    chance, errors, steps = random.Random(SEED), tmp_path / "errors", [0] * 4
    errors.touch()

    def start(place):
        return Job(train(place) if place < 3 else write(chance.random()), errors)

    end = time.monotonic() + SECONDS
    while time.monotonic() < end or not all(steps):
        assert time.monotonic() < end + PATIENCE, steps
        create(tmp_path / "disk").close()
        jobs = list(map(start, range(4)))
        try:
            for _ in range(12):
                time.sleep(chance.uniform(0, 0.4))
                place = chance.randrange(4)
                if chance.random() < 0.3:
                    jobs[place].kill_a_worker()
                else:
                    steps[place] += jobs[place].kill()
                    jobs[place] = start(place)
        finally:
            steps = [before + job.kill() for before, job in zip(steps, jobs, strict=True)]
        assert errors.read_text() == ""
        command("check")
        pinhold.Arena.remove("test")

    with create(tmp_path / "disk") as arena:
        cached = pictures(arena)
        assert cached.stats()["samples"] > 0
        assert all(map(is_whole, pinhold.DataLoader(cached, 8)))
        assert (cached.stats()["samples"], arena.disk_stats()["damaged"]) == (COUNT, 0)
    print("steps of each job:", steps)
