"""Getting many values at once, and making a missing one once."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pinhold
from support import python


def test_get_many_gives_what_get_gives(arena):
    arena.update({key: key * 2 for key in range(0, 100, 2)})
    arena.update({"1": np.arange(3), b"1": b"raw"})
    assert arena.get_many(np.arange(100), -1) == [arena.get(key, -1) for key in range(100)]
    array, raw, missing = arena.get_many(iter(["1", b"1", 1]))
    assert array.tolist() == [0, 1, 2]
    assert (array.flags.writeable, raw, missing) == (False, b"raw", None)
    assert arena.get_many(["1"], copy=True)[0].flags.writeable
    assert arena.get_many([]) == []


def test_get_many_refuses_what_is_no_keys(arena):
    for keys in ["key", b"key", [1.5], 7]:
        with pytest.raises(TypeError):
            arena.get_many(keys)


def test_get_many_keeps_no_view_of_what_it_copies():
    arena = pinhold.Arena(size="1MiB", max_views=32)
    arena["key"] = b"value"
    assert arena.get_many(["key"] * 1000) == [b"value"] * 1000


@pytest.mark.parametrize("count", [3, 3000])
def test_the_maker_gets_what_get_gives(arena, count):
    made = np.arange(count)
    value = arena.get_or_put("key", lambda: made)
    assert np.array_equal(value, made)
    assert not value.flags.writeable
    assert np.shares_memory(value, arena["key"])
    assert arena.get_or_put("key", pytest.fail, copy=True).flags.writeable
    assert arena.get_or_put("none", lambda: None) is None
    assert arena.get_or_put("none", pytest.fail) is None


def test_a_failure_reaches_its_caller_and_stores_nothing(arena):
    error = KeyError("mine")

    def fail():
        raise error

    with pytest.raises(KeyError) as raised:
        arena.get_or_put("key", fail)
    assert raised.value is error
    with pytest.raises(MemoryError):
        arena.get_or_put("key", lambda: bytes(32 << 20))
    with pytest.raises(TypeError, match="setdefault"):
        arena.get_or_put("key", 7)
    assert arena.get_or_put("key", lambda: arena.get_or_put("key", lambda: 1) + 1) == 1


def test_threads_wait_for_one_maker_without_the_gil(arena):
    calls = []

    def make():
        calls.append(None)
        time.sleep(0.2)
        if len(calls) == 1:
            raise OSError("the first fails")
        return len(calls)

    with ThreadPoolExecutor(6) as pool:
        results = [pool.submit(arena.get_or_put, "key", make) for _ in range(6)]
    assert [each.result() for each in results if not each.exception()] == [2] * 5


# The child is inside `make`, which keeps the GIL and never returns.
WITH_MAKER = """
import ctypes, os, signal, threading, pinhold
arena, (wait, tell) = pinhold.Arena(size="1MiB"), os.pipe()
if (child := os.fork()) == 0:
    arena.get_or_put("key", lambda: (os.write(tell, b"x"), ctypes.PyDLL(None).sleep(100)))
    os._exit(1)
os.read(wait, 1)
try:
    {}
finally:
    os.kill(child, signal.SIGKILL)
"""


@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP"])
def test_a_waiter_takes_over(name):
    steps = f"""threading.Timer(0.2, os.kill, (child, signal.{name})).start()
    print(arena.get_or_put("key", lambda: "second"))"""
    assert python(WITH_MAKER.format(steps)) == "second"


def test_a_slow_maker_is_awaited_until_ctrl_c():
    steps = """signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        arena.get_or_put("key", lambda: "second")
    except KeyboardInterrupt:
        print("interrupted", len(arena))"""
    assert python(WITH_MAKER.format(steps)) == "interrupted 0"


def test_the_interpreter_ends_while_daemons_make_and_wait():
    script = """
    import threading, time, pinhold
    arena = pinhold.Arena(size="1MiB")
    def make():
        while True:
            time.sleep(0.001)
    for _ in range(3):
        threading.Thread(target=arena.get_or_put, args=("key", make), daemon=True).start()
    time.sleep(0.1)
    print("done")
    """
    assert python(script) == "done"
