"""Element types, and values as the bytes of one element."""

from __future__ import annotations

import functools
import importlib
import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .values import LARGEST_SIZE

type DType = np.dtype[Any]

# NumPy has no bfloat16. This opaque record stands for it, and host arrays are `ml_dtypes.bfloat16`.
# NumPy casts a record to a number only if it has one field. The empty one also aligns it.
BFLOAT16: DType = np.dtype([("bfloat16", "V2"), ("opaque", "u2", (0,))], align=True)

_USER_DEFINED = 2  # The `isbuiltin` of a dtype from another package.


def element_type(dtype: DTypeLike) -> DType:
    """`dtype` as the GPU stores it: plain data, in native byte order."""
    return _named_type(dtype) if type(dtype) is str else _element_type(dtype)


@functools.lru_cache(256)
def _named_type(name: str) -> DType:
    return BFLOAT16 if name == "bfloat16" else _element_type(name)


def _element_type(dtype: DTypeLike) -> DType:
    result: DType = np.dtype(dtype)
    if result.hasobject or not result.itemsize or result.subdtype:
        raise TypeError(f"dtype must be plain data of a fixed size, not {result}")
    if not result.isnative:
        result = result.newbyteorder("=")
    return _replace_bfloat16(result, BFLOAT16) if result.kind == "V" else result


def _replace_bfloat16(dtype: DType, replacement: DType) -> DType:
    """Return `dtype` with `replacement` for either spelling of bfloat16, in its fields too."""
    if _is_bfloat16(dtype):
        return replacement
    if not any(map(_is_bfloat16, _list_scalar_types(dtype))):
        return dtype
    if dtype.subdtype:
        return np.dtype((_replace_bfloat16(dtype.base, replacement), dtype.shape))
    names = dtype.names or ()
    fields: Any = dtype.fields
    layout: Any = {
        "names": names,
        "formats": [_replace_bfloat16(fields[name][0], replacement) for name in names],
        "offsets": [fields[name][1] for name in names],
        "itemsize": dtype.itemsize,
    }
    result: DType = np.dtype(layout, align=dtype.isalignedstruct)
    return result


def _is_bfloat16(dtype: DType) -> bool:
    return dtype == BFLOAT16 or dtype.type.__name__ == "bfloat16"


@functools.lru_cache(256)
def _list_scalar_types(dtype: DType) -> frozenset[DType]:
    """List the dtypes of the scalars in an element. `BFLOAT16` counts as a scalar."""
    if not (base := dtype.base).fields or base == BFLOAT16:
        return frozenset((base,))
    return frozenset().union(*(_list_scalar_types(field[0]) for field in base.fields.values()))


def _is_opaque(dtype: DType) -> bool:
    return dtype.kind == "V" and BFLOAT16 in _list_scalar_types(dtype)


def to_host_dtype(dtype: DType) -> DType:
    """Return the dtype with which NumPy reads and writes the values of `dtype`."""
    if not _is_opaque(dtype):
        return dtype
    try:
        ml_dtypes = importlib.import_module("ml_dtypes")
    except ImportError:
        raise TypeError(
            "NumPy needs ml_dtypes for bfloat16 values: install cudaflow[bfloat16], "
            'or use view("u2") for the bit patterns'
        ) from None
    return _replace_bfloat16(dtype, np.dtype(ml_dtypes.bfloat16))


def check_source_dtype(dtype: DType) -> None:
    """Reject host data of `BFLOAT16`: NumPy stores a number there as its first two bytes."""
    if _is_opaque(dtype):
        raise TypeError(
            "a NumPy array of cudaflow.BFLOAT16 holds no numbers: use ml_dtypes.bfloat16 from "
            'cudaflow[bfloat16], or pass bit patterns as uint16 with the memory\'s view("u2")'
        )


def is_extension_dtype(dtype: DType) -> bool:
    """Return whether `dtype` is from a package such as ml_dtypes. Its `kind` is then arbitrary."""
    return dtype.isbuiltin == _USER_DEFINED


def type_name(dtype: DType) -> str:
    return "bfloat16" if dtype == BFLOAT16 else str(dtype)


def array_size(shape: tuple[int, ...], dtype: DType) -> int:
    """The bytes in an array, which must be a size that CUDA can be asked for."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes > LARGEST_SIZE:
        raise ValueError(f"shape {shape} of {type_name(dtype)} overflows a 64-bit size")
    return nbytes


def scalar_bytes(value: Any, dtype: DType) -> bytes:
    """`value` as one element of `dtype`. Rounding is fine; losing the value is an error."""
    if type(value) is int or (type(value) is float and value):  # 0.0 would stand for -0.0.
        return _remembered_bytes(value, dtype)
    return _scalar_bytes(value, dtype)


def _scalar_bytes(value: Any, dtype: DType) -> bytes:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, np.generic) and is_extension_dtype(value.dtype):
        value = value.item()
    if dtype == BFLOAT16:
        return _bfloat16_bytes(value)
    if dtype.type.__module__ == "ml_dtypes" and "complex" not in dtype.name:
        return _encode_narrow_number(value, dtype)
    if dtype.kind not in "biufc":
        return _other_bytes(value, dtype)
    if isinstance(value, np.bool_):
        value = bool(value)
    if not isinstance(value, numbers.Complex if dtype.kind == "c" else numbers.Real):
        shown = type(value).__name__ if hasattr(value, "shape") else repr(value)
        raise TypeError(f"{shown} is not a value of {dtype}")
    if dtype.kind in "biu":
        if not isinstance(value, numbers.Integral) and not float(value).is_integer():  # type: ignore[arg-type]
            raise TypeError(f"{value!r} is not a whole number")
        value = int(value)  # type: ignore[call-overload]
        if dtype.kind == "b" and value not in (0, 1):
            raise ValueError(f"{value!r} does not fit in bool")
    try:
        with np.errstate(over="raise"):
            return np.array(value, dtype).tobytes()
    except (OverflowError, FloatingPointError):
        raise ValueError(f"{value!r} does not fit in {dtype}") from None


_remembered_bytes = functools.lru_cache(256, typed=True)(_scalar_bytes)


def _bfloat16_bytes(value: Any) -> bytes:
    if isinstance(value, np.void):
        check_source_dtype(value.dtype)
    bits = int.from_bytes(scalar_bytes(value, np.dtype("<f4")), "little")
    # The top half of a float32, rounded to the nearest even.
    rounded = 0x7FC0 if math.isnan(value) else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if rounded & 0x7FFF == 0x7F80 and math.isfinite(value):
        raise ValueError(f"{value!r} does not fit in bfloat16")
    return rounded.to_bytes(2, "little")


def _encode_narrow_number(value: Any, dtype: DType) -> bytes:
    """Encode a float8, int4 or similar. ml_dtypes wraps, saturates or gives NaN silently."""
    is_integer = "int" in dtype.name
    wide_dtype = np.dtype("i8" if is_integer else "f8")
    wide = np.frombuffer(scalar_bytes(value, wide_dtype), wide_dtype)
    with np.errstate(all="ignore"):
        element = wide.astype(dtype)
    number, result = wide.item(), element.item()
    max_rounded = -1 if is_integer else float(importlib.import_module("ml_dtypes").finfo(dtype).max)
    if math.isnan(number) != math.isnan(result) or (abs(number) > max_rounded and result != number):
        raise ValueError(f"{value!r} does not fit in {dtype}")
    return element.tobytes()


def _other_bytes(value: Any, dtype: DType) -> bytes:
    if dtype.subdtype:
        items = np.broadcast_to(np.array(value, object), dtype.shape).flat
        return b"".join(scalar_bytes(item, dtype.base) for item in items)
    if dtype.fields and dtype.names:
        count = len(dtype.names)
        parts: Any = (value,) * count if isinstance(value, numbers.Number) else value
        is_record = isinstance(parts, tuple | list | np.void)
        if not is_record or len(parts) != count:
            raise TypeError(f"{value!r} is not a record of {count} fields")
        data = bytearray(dtype.itemsize)  # Zeros, so that padding is the same every time.
        for name, part in zip(dtype.names, list(parts), strict=True):
            field, start = dtype.fields[name][:2]
            data[start : start + field.itemsize] = scalar_bytes(part, field)
        return bytes(data)
    try:
        element = np.array(value, dtype)
    except (OverflowError, ValueError) as error:
        raise ValueError(f"{value!r} does not fit in {dtype}: {error}") from None
    if element.ndim or (
        dtype.kind in "SUV" and np.array(value, dtype.kind).nbytes > element.nbytes
    ):
        raise ValueError(f"{value!r} does not fit in {dtype}")
    return element.tobytes()


def decode_scalar(data: bytes, dtype: DType) -> Any:
    """Return the element at the start of `data` as a Python scalar, or as nested tuples of them."""
    if dtype == BFLOAT16:
        return np.frombuffer(b"\0\0" + data[:2], "<f4").item()
    if dtype.subdtype:
        row = np.dtype((dtype.base, dtype.shape[1:]))
        return tuple(decode_scalar(data[i * row.itemsize :], row) for i in range(dtype.shape[0]))
    if dtype.fields and dtype.names:
        fields = (dtype.fields[name] for name in dtype.names)
        return tuple(decode_scalar(data[field[1] :], field[0]) for field in fields)
    return np.frombuffer(data, dtype, 1).item()


def snapshot(value: Any) -> Any:
    """A value that was accepted as a scalar or record, safe from later changes to the original."""
    if type(value) is int or type(value) is float:
        return value
    if isinstance(value, np.ndarray | np.void):
        return np.asarray(value).copy()[()]
    return tuple(map(snapshot, value)) if isinstance(value, tuple | list) else value
