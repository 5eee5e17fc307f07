"""Values come back as they went in."""

import collections
import pickle

import numpy as np
import pytest
from PIL import Image

from support import mapping_of, python

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
RECORD = np.dtype([("a", "u1"), ("b", ">f8", (2,)), ("c", "M8[s]")], align=True)
DTYPES = ["?", "i1", ">u2", "q", "l", "e", "g", "D", "S3", "U2", "M8[ms]", "m8[3D]", "V5", RECORD]
DTYPES += [np.dtype("i4", metadata={"unit": "m"})]
DENSE = {
    "C": CUBE,
    "Fortran": np.asfortranarray(CUBE),
    "transposed": CUBE.transpose(2, 0, 1),
    "no axes": np.array(2.5),
    "many axes": np.ones((2,) * 9).T,
    "unaligned": np.frombuffer(bytes(range(17)), "i4", offset=1),
}
OTHERS = {
    "gaps": CUBE[:, ::2, 1:],
    "one axis with gaps": np.arange(10)[::3],
    "reversed": CUBE[::-1, :, ::-1],
    "broadcast": np.broadcast_to(np.arange(3), (4, 3)),
    "one item": CUBE[:1, :1, 1::5],
    "empty": np.empty((3, 0, 2)),
    "empty and transposed": np.empty((3, 0, 2)).T,
}
Pair = collections.namedtuple("Pair", "image label")


class Tagged(np.ndarray):
    pass


@pytest.fixture(params=["alone", "nested"])
def through(request, arena):
    def through(value, **options):
        arena["k"] = value if request.param == "alone" else {"in": [value]}
        back = arena.get("k", **options)
        return back if request.param == "alone" else back["in"][0]

    return through


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(through, dtype):
    array = np.frombuffer(bytes([0, 1] * 3 * np.dtype(dtype).itemsize), dtype).reshape(2, 3)
    back = through(array)
    assert (back.dtype, back.dtype.type) == (array.dtype, array.dtype.type)
    assert back.dtype.metadata == array.dtype.metadata
    assert (back.shape, back.tobytes()) == (array.shape, array.tobytes())
    assert not back.flags.writeable


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("layout", DENSE | OTHERS)
def test_layouts(through, layout, copy):
    array = (DENSE | OTHERS)[layout]
    back = through(array, copy=copy)
    np.testing.assert_array_equal(back, array, strict=True)
    assert type(back) is np.ndarray and back.flags.aligned
    assert back.flags.writeable == bool(copy)
    assert layout in OTHERS or back.strides == array.strides


def test_an_array_lies_in_a_read_only_mapping(through, folder):
    back = through(CUBE)
    with pytest.raises(ValueError):
        back.flags.writeable = True
    address = back.ctypes.data
    permissions, file, _ = mapping_of(address)
    assert permissions == "r--s" and folder in file
    assert address % 64 == 0


def test_array_subclasses(through, tmp_path):
    tagged = CUBE.view(Tagged)
    tagged.unit = "m"
    assert (type(back := through(tagged)), back.unit) == (Tagged, "m")
    masked = np.ma.array([1, 2, 3], mask=[0, 1, 0], fill_value=9)
    assert through(masked).filled().tolist() == [1, 9, 3]
    assert through(np.rec.array([(1, 2.0)], names="a,b")).b.tolist() == [2.0]
    mapped = np.memmap(tmp_path / "file", np.uint8, "w+", shape=10)
    mapped[:] = range(10)
    assert (type(back := through(mapped[7:])), back.tolist()) == (np.memmap, [7, 8, 9])
    assert through(np.array([{"a": 1}, None])).tolist() == [{"a": 1}, None]


@pytest.mark.parametrize(
    "value",
    [
        *(b"", b"abc", bytes(range(256)) * 2000, b"\x93pinhold", b"\x93pinhold" * 500),
        *(bytearray(b"abc"), pickle.dumps(1), "text", None, 2**70, np.float16(1), np.bytes_(b"a")),
        *(Pair(1, {2}), collections.OrderedDict(b=1, a=2)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values(through, value):
    assert (type(back := through(value)), back) == (type(value), value)


@pytest.mark.parametrize("value", [b"", b"abc", b"\x93pinhold!"])
def test_bytes_can_be_viewed(arena, value):
    arena["k"], arena["other"] = value, 1
    assert arena.view("k") == value and arena.view("k").readonly
    with pytest.raises(TypeError, match="not bytes"):
        arena.view("other")


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "I;16", "F", "RGBA palette"])
def test_images(through, mode):
    image = Image.frombytes("RGBA", (4, 4), bytes(range(0, 256, 4)))
    image = image.quantize(8) if mode == "RGBA palette" else image.convert("L").convert(mode)
    back = through(image)
    assert back == image
    assert back.convert("RGBA").tobytes() == image.convert("RGBA").tobytes()


def test_what_is_in_a_value_twice_comes_back_as_one(through):
    image = Image.new("RGBA", (2, 2)).quantize(2)
    tagged, notes = CUBE.view(Tagged), []
    image.info["notes"] = tagged.notes = notes
    back = through([CUBE, CUBE, image, image, tagged, notes], copy=True)
    assert back[0] is back[1] and back[2] is back[3]
    assert back[2].info["notes"] is back[4].notes is back[5]


def test_a_memoryview_is_stored_as_its_bytes(arena):
    arena["k"] = memoryview(b"abcd")[::2]
    assert arena["k"] == b"ac"


def test_a_value_that_cannot_be_pickled_changes_nothing(arena):
    arena["k"] = 1
    with pytest.raises(TypeError, match="generator"):
        arena["k"] = (CUBE, (each for each in ()))
    assert arena["k"] == 1


def test_torch_is_not_imported():
    script = """
        import sys, pinhold
        print(pinhold.CachedDataset([[1]], pinhold.Arena(size="1MiB"))[0], "torch" in sys.modules)
    """
    assert python(script) == "[1] False"
