"""Opening an arena, and using it as a mapping."""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import MutableMapping
from pathlib import Path

import numpy as np
import pytest

import pinhold
from pinhold import Arena
from support import COMMAND, PATIENCE, Child, churn, python


def test_it_is_a_mapping(arena):
    assert isinstance(arena, MutableMapping)
    arena.update({"a": 1, b"b": None, 3: [3]})
    assert dict(arena.items()) == {"a": 1, b"b": None, 3: [3]}
    assert (len(arena), "a" in arena, "z" in arena) == (3, True, False)
    assert (arena.get("z"), arena.get("z", 5), arena.get(b"b", 5)) == (None, 5, None)
    assert (arena.setdefault("a", 2), arena.setdefault("z", 2), arena.pop("z")) == (1, 2, 2)
    del arena["a"]
    for use in (arena.__getitem__, arena.__delitem__, arena.view):
        with pytest.raises(KeyError, match="'a'"):
            use("a")
    arena.clear()
    assert list(arena) == []
    assert {arena: 1}[arena] == 1


def test_every_key_is_its_own(arena):
    keys = [1, "1", b"1", -1, 0, 2**80, -(2**80), "", b"", "é\0", "\udcff", b"\xff"]
    keys += [b"py1.int:1", b"py1.int:01", b"py1.str:1", b"py1.str:\xff", "py1.str:1"]
    keys += [b"py1.bytes:", b"py1.bytes:1", b"py1.bytes:py1.int:1"]
    model = {key: number for number, key in enumerate(keys)}
    arena.update(model)
    assert dict(arena.items()) == model
    assert arena[np.uint8(1)] == arena[True] == arena[1]


@pytest.mark.parametrize("key", [1.0, None, (1,), bytearray(b"a"), np.zeros(2, int)])
def test_other_keys_are_refused(arena, key):
    with pytest.raises(TypeError):
        arena[key] = b""


def test_a_key_has_a_limit(arena):
    arena[b"k" * 4096] = arena["k" * 4088] = 1
    with pytest.raises(ValueError, match="4096"):
        arena["k" * 4089] = 1


def test_a_missing_str_points_to_its_bytes(arena):
    arena[b"k"] = 1
    with pytest.raises(KeyError, match="as bytes"):
        arena["k"]


def test_iteration_passes_over_keys_that_go_meanwhile(arena):
    arena.update({key: key for key in range(1000)})
    assert sorted(arena.values()) == list(range(1000))
    items = iter(arena.items())
    next(items)
    arena.clear()
    assert list(items) == []


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"name": "absent"}, FileNotFoundError, "no arena"),
        ({"name": "test", "size": "32MiB"}, ValueError, "16 MiB"),
        ({"name": "a/b", "size": "1MiB"}, ValueError, "a/b"),
        ({"name": "a", "size": "lots"}, ValueError, "not a size"),
        ({"name": "a", "size": -1}, ValueError, "negative"),
        ({"name": "a", "size": 2**70}, ValueError, "out of range"),
        ({"name": "a", "size": "1MiB", "max_clients": -1}, ValueError, "max_clients="),
        ({"name": "a", "size": 1e9}, TypeError, "size="),
        ({"name": "a", "size": "1MiB", "when_full": "x"}, ValueError, "evict"),
        ({"name": "a", "size": "1MiB", "claim_timeout": -1}, ValueError, "seconds"),
        ({"name": "a", "sise": "1MiB"}, TypeError, "sise"),
        ({}, ValueError, "size"),
    ],
)
def test_mistakes_in_opening(arena, options, error, words):
    with pytest.raises(error, match=words):
        Arena(**options)


def test_a_full_arena_refuses_or_evicts():
    refusing, evicting = (Arena(size="2MiB", when_full=how) for how in ("refuse", "evict"))
    with pytest.raises(MemoryError):
        for key in range(30):
            refusing[key] = bytes(100_000)
    assert 0 in refusing and key not in refusing
    for key in range(30):
        evicting[key] = bytes(100_000)
    assert 29 in evicting and evicting.stats()["evictions"] == 30 - len(evicting) > 0
    assert [evicting.get(key) is None for key in (29, 0, 1)] == [False, True, True]
    keys = len(evicting)
    assert evicting.counters() == {"keys": keys, "hits": 1, "misses": 2, "evictions": 30 - keys}


def test_a_temporary_arena_goes_with_its_process(folder):
    python("import pinhold; a = pinhold.Arena('t', size='1MiB', temporary=True); a[1] = b''")
    assert os.listdir(folder) == []


def test_an_array_outlives_its_key_and_its_arena(arena):
    arena["k"] = np.arange(100_000)
    array = arena["k"]
    arena["k"] = np.zeros(100_000)
    arena.clear()
    churn(arena)
    arena.close()
    Arena.remove("test")
    assert (array == np.arange(100_000)).all()
    with pytest.raises(ValueError, match="closed"):
        arena["k"]


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: {"in": [array]}])
def test_a_value_is_freed_with_its_last_array_and_needs_no_collector(arena, wrap):
    gc.disable()
    try:
        for _ in range(5):
            arena["k"] = wrap(np.zeros(10 << 20, np.uint8))
            assert len(arena.pop("k"))
    finally:
        gc.enable()


def test_an_array_stays_right_in_a_forked_child(arena):
    arena["k"] = np.arange(100_000)
    arrays = [arena["k"]]

    def child():
        assert (arrays[0] == np.arange(100_000)).all()
        arena["reply"] = 7

    with Child(child):
        arrays.clear()
        del arena["k"]
        churn(arena)
    assert arena["reply"] == 7


def double(arena):
    arena["out"] = arena["in"] * 2


@pytest.mark.parametrize("name", ["named", None])
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_it_reaches_a_child_process(name, method):
    arena = Arena(name, size="1MiB")
    arena["in"] = np.arange(3)
    child = multiprocessing.get_context(method).Process(target=double, args=(arena,))
    child.start()
    child.join(PATIENCE)
    assert arena["out"].tolist() == [0, 2, 4]


@pytest.mark.parametrize("name", ["named", None])
def test_a_pickle_keeps_the_lock_timeout(name):
    arena = Arena(name, size="1MiB", lock_timeout=77)
    assert pickle.loads(pickle.dumps(arena))._lock_timeout == 77


def test_one_pickle_reaches_any_number_of_programs_and_costs_no_descriptors():
    arena = Arena(size="1MiB")
    arena["k"] = 7
    descriptors = os.listdir("/proc/self/fd")
    pickles = {pickle.dumps(arena) for _ in range(50)}
    assert os.listdir("/proc/self/fd") == descriptors
    script = f"import pickle; print(pickle.loads({pickles.pop()!r})['k'])"
    assert [python(script), python(script)] == ["7", "7"]


def test_a_pickle_keeps_an_arena_without_a_name_until_that_is_closed():
    assert pickle.loads(pickle.dumps(Arena(size="2MiB"))).size == 2 << 20
    with Arena(size="1MiB") as arena:
        pickled = pickle.dumps(arena)
    # The next arena gets the closed one's descriptor.
    with Arena(size="1MiB"), pytest.raises(FileNotFoundError, match="has closed it"):
        pickle.loads(pickled)


@pytest.mark.parametrize("name", ["named", None])
def test_an_arena_crosses_a_pipe_though_it_is_closed_or_removed_meanwhile(name):
    arena, (inbox, outbox) = Arena(name, size="1MiB"), multiprocessing.Pipe()
    arena["k"] = 7
    outbox.send(arena)
    if name:
        Arena.remove(name)
    else:
        arena.close()
    assert inbox.recv()["k"] == 7


def test_list():
    assert Arena.list() == []
    Arena("b", size="1MiB"), Arena("a", size="1MiB"), Arena(size="1MiB")
    assert Arena.list() == ["a", "b"]


def test_a_pickle_never_opens_another_arena(arena):
    pickled = pickle.dumps(arena)
    Arena.remove("test")
    Arena("test", size="1MiB")
    with pytest.raises(FileNotFoundError, match="another has its name"):
        pickle.loads(pickled)


@pytest.mark.parametrize("copy", ["in", "out"])
def test_a_long_copy_lets_other_threads_run(copy):
    arena, value = Arena(size="32MiB"), bytes(8 << 20)
    arena["k"] = value
    go = threading.Event()
    other = threading.Thread(target=lambda: go.wait() and arena.view("k") and go.clear())
    interval = sys.getswitchinterval()
    # Now this thread keeps the GIL unless it gives it up.
    sys.setswitchinterval(10 * PATIENCE)
    try:
        other.start()
        go.set()
        deadline = time.monotonic() + PATIENCE
        while go.is_set() and time.monotonic() < deadline:
            arena.update(k=value) if copy == "in" else arena["k"]
        assert not go.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_ctrl_c_leaves_the_arena_usable():
    script = """
        import signal, numpy as np, pinhold
        # The kernel's timer, since an interrupt would break the start of a thread that sends it.
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        arena = pinhold.Arena(size="16MiB")
        arena["k"] = (np.ones(200_000), 1)
        for round in range(20):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0001 + 0.002 * round)
                while True:
                    arena["k"] = arena["k"]
            except KeyboardInterrupt:
                pass
        print(arena.pop("k")[0].sum(), len(arena.alloc("12MiB")))
    """
    assert python(script) == f"200000.0 {12 << 20}"


def test_the_command_is_installed():
    beside = Path(pinhold.__file__).parent.parent / "bin"  # Where `pip install --target` puts it.
    script = shutil.which("pinhold", path=f"{beside}:{sysconfig.get_path('scripts')}")
    version = subprocess.check_output([script, "--version"], text=True, timeout=PATIENCE)
    assert version.split() == ["pinhold", pinhold.__version__]
    assert subprocess.run([script, "nonsense"], capture_output=True).returncode == 2


def test_ctrl_c_ends_the_command(arena):
    def allow_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    put = [*COMMAND, "arena", "put", "test", "k"]
    with subprocess.Popen(put, stdin=subprocess.PIPE, preexec_fn=allow_ctrl_c) as command:
        # More than a pipe holds, so the command has begun to read.
        command.stdin.write(bytes(2 << 20))
        command.stdin.flush()
        command.send_signal(signal.SIGINT)
        assert command.wait(PATIENCE) == -signal.SIGINT
    assert b"k" not in arena


@pytest.mark.parametrize(("verb", "descriptor"), [("put", 0), ("get", 1)])
def test_the_command_fails_on_a_closed_stream(arena, verb, descriptor):
    arena[b"k"] = b"value"
    ended = subprocess.run(
        [*COMMAND, "arena", verb, "test", "k"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: os.close(descriptor),
    )
    assert ended.returncode == 1 and b"is closed" in ended.stderr
    assert arena[b"k"] == b"value"
