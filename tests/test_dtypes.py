"""bfloat16 and the other ml_dtypes types keep their values on the host."""

import sys

import numpy as np
import pytest

import cudaflow as cf
from cudaflow.kernels.signature import Signature
from kit import ByInterface, read

ml_dtypes = pytest.importorskip("ml_dtypes")


def make_record_dtype(bfloat16):
    return np.dtype([("id", "u1"), ("weights", bfloat16, 2), ("total", "f8")], align=True)


@pytest.mark.parametrize("kind", [cf.PinnedMemory, cf.ManagedMemory])
def test_bfloat16_is_read_and_written_as_numbers(stream, kind):
    memory, device_memory = kind(2, "bfloat16"), cf.DeviceMemory(2, "bfloat16")
    stream.fill(memory, 1.5)
    assert np.asarray(memory, "f4").tolist() == [1.5, 1.5]
    np.asarray(memory)[1] = -3
    stream.copy(device_memory, memory)
    assert device_memory.to_numpy().dtype == ml_dtypes.bfloat16
    assert read(device_memory) == [1.5, -3]
    assert read(device_memory.view("u2")) == [0x3FC0, 0xC040]


def test_bfloat16_without_ml_dtypes_raises_on_the_host(stream, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    memory, records = cf.PinnedMemory(1, "bfloat16"), cf.PinnedMemory(1, [("x", cf.BFLOAT16)])
    stream.fill(memory, 1.5)
    for convert in memory.to_numpy, records.to_numpy, lambda: np.asarray(memory):
        with pytest.raises(TypeError, match=r'cudaflow\[bfloat16\].*view\("u2"\)'):
            convert()
    assert read(memory.view("u2")) == 0x3FC0
    assert memory.__dlpack__(copy=True)


def test_opaque_host_array_is_neither_cast_nor_uploaded(stream):
    memory, array = cf.DeviceMemory(2, "bfloat16"), np.ones(2, cf.BFLOAT16)
    for dtype in "f4", "u2", "?":
        with pytest.raises(TypeError):
            array.astype(dtype)
    for upload in (
        lambda: cf.DeviceMemory.from_numpy(array),
        lambda: cf.DeviceMemory.from_numpy(np.ones(1, make_record_dtype(cf.BFLOAT16))),
        lambda: stream.copy(memory, array),
        lambda: stream.fill(memory, array[0]),
    ):
        with pytest.raises(TypeError, match="ml_dtypes.bfloat16"):
            upload()


def test_bfloat16_field_keeps_its_values(stream, graph):
    expected = np.array([(1, (1.5, -2), 3)], make_record_dtype(ml_dtypes.bfloat16))
    memory = cf.DeviceMemory(1, make_record_dtype(cf.BFLOAT16))
    stream.copy(memory, expected)
    np.testing.assert_array_equal(memory.to_numpy(), expected, strict=True)
    stream.fill(memory, (2, (0.5, 4), 6))
    assert memory.to_numpy()["weights"].tolist() == [[0.5, 4]]
    assert graph.add_fill(memory, expected[0]).params.value == (1, (1.5, -2), 3)


@pytest.mark.parametrize("dtype", [cf.BFLOAT16, make_record_dtype(cf.BFLOAT16)])
def test_array_interface_preserves_the_dtype(stream, dtype):
    src, dst = cf.DeviceMemory(2, dtype), cf.DeviceMemory(2, dtype)
    stream.fill(src, 3)
    stream.copy(dst, ByInterface(src))
    assert dst.to_numpy().tobytes() == src.to_numpy().tobytes()


@pytest.mark.parametrize(
    ("name", "value", "invalid_values"),
    [
        ("float8_e4m3fn", 1.5, [1000, np.inf]),
        ("float8_e5m2", -np.inf, [1e9]),
        ("float4_e2m1fn", 6, [100, np.nan]),
        ("int4", -8, [8, 1.5]),
    ],
)
def test_narrow_fill_keeps_the_value_or_raises(stream, name, value, invalid_values):
    memory = cf.DeviceMemory(2, getattr(ml_dtypes, name))
    stream.fill(memory, value)
    for invalid_value in invalid_values:
        with pytest.raises((TypeError, ValueError), match="does not fit|whole number"):
            stream.fill(memory, invalid_value)
    assert read(memory) == [value] * 2
    with pytest.raises(BufferError, match=name):
        memory.__dlpack__()


def test_ml_dtypes_scalar_is_converted_by_value(stream):
    memory = cf.DeviceMemory(1, "f4")
    stream.fill(memory, ml_dtypes.bfloat16(1.5))
    assert read(memory) == 1.5
    signature = Signature.stated("kernel", [ml_dtypes.float8_e5m2, ml_dtypes.bfloat16])
    assert signature.pack([1.5, 1.5], 0)[0] == bytes.fromhex("3e c03f")
