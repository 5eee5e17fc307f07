"""Blocks, and what points into them."""

import io
import multiprocessing
import pickle

import numpy as np
import pytest

from support import PATIENCE, Child, churn


def produce(arena, queue):
    block = arena.alloc(600_000)
    np.frombuffer(block, np.int32)[:] = np.arange(150_000)
    queue.put(block.export())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_block_crosses_a_queue_and_outlives_its_sender(arena, method):
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    sender = context.Process(target=produce, args=(arena, queue))
    sender.start()
    handle = queue.get(timeout=PATIENCE)
    sender.join(PATIENCE)
    churn(arena)
    assert len(handle) == 16
    assert (np.frombuffer(arena.claim(handle), np.int32) == np.arange(150_000)).all()
    with pytest.raises(ValueError, match="claimed already"):
        arena.claim(handle)


@pytest.mark.parametrize("size", [0, 1, 5000])
def test_a_block_is_a_writable_buffer(arena, size):
    block = arena.alloc(size)
    assert io.BytesIO(b"x" * 9999).readinto(block) == len(block) == size
    assert bytes(arena.claim(block.export())) == b"x" * size


POINTERS = {
    "memoryview": memoryview,
    "slice": lambda block: memoryview(block)[8:],
    "frombuffer": lambda block: np.frombuffer(block)[1:],
    "ndarray of a memoryview": lambda block: np.ndarray(8, buffer=memoryview(block)),
}


@pytest.mark.parametrize("end", ["export", "free"])
@pytest.mark.parametrize("pointer", POINTERS)
def test_a_block_is_not_given_up_while_something_points_into_it(arena, pointer, end):
    block = arena.alloc(64)
    pointer = POINTERS[pointer](block)
    with pytest.raises(BufferError, match="still points"):
        getattr(block, end)()
    del pointer
    getattr(block, end)()
    for use in (memoryview, type(block).export):
        with pytest.raises(ValueError, match="exported or freed"):
            use(block)


def test_an_array_that_keeps_no_buffer_never_reaches_memory_of_others(arena):
    exported, freed = arena.alloc(100_000), arena.alloc(100_000)
    arrays = [np.ndarray(100_000, np.uint8, buffer=block) for block in (exported, freed)]
    arrays[0][:] = arrays[1][:] = 1
    claimed = arena.claim(exported.export())
    freed.free()
    del exported, freed
    churn(arena)
    assert (np.array(arrays) == 1).all()
    arrays[0][:] = 2
    assert bytes(claimed) == b"\1" * 100_000


def test_an_array_keeps_its_block_and_then_frees_it(arena):
    for _ in range(3):
        array = np.frombuffer(arena.alloc("10MiB"), np.uint8)
        array[:] = 5
        churn(arena)
        assert (array == 5).all()
        del array


def test_an_inherited_block_stays_the_parents(arena):
    blocks = [arena.alloc(100_000)]
    memoryview(blocks[0])[:4] = b"mine"

    def child():
        for use in (memoryview, type(blocks[0]).export):
            with pytest.raises(RuntimeError, match="fork"):
                use(blocks[0])
        blocks.pop().free()
        churn(arena)

    with Child(child):
        pass
    assert bytes(blocks[0])[:4] == b"mine"


def test_mistakes(arena):
    for handle in (b"short", bytes(16), b"x" * 16):
        with pytest.raises(ValueError, match="handle"):
            arena.claim(handle)
    with pytest.raises(ValueError, match="negative"):
        arena.alloc(-1)
    with pytest.raises(MemoryError, match="larger arena"):
        arena.alloc(1 << 40)
    with pytest.raises(TypeError, match="export"):
        pickle.dumps(arena.alloc(1))


def test_dlpack_shares_the_bytes_and_keeps_the_block(arena):
    block = arena.alloc(100)
    array = np.from_dlpack(block)
    memoryview(block)[:] = bytes(range(100))
    assert (array.dtype, array.tolist()) == (np.uint8, list(range(100)))
    with pytest.raises(BufferError):
        block.export()
    del array
    block.free()
    with pytest.raises(ValueError, match="exported or freed"):
        np.from_dlpack(block)
