"""DLPack capsules. Their producers own and delete them, so only the tensor inside is touched."""

from __future__ import annotations

import contextlib
import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..elements import BFLOAT16, DType, is_extension_dtype, type_name

if TYPE_CHECKING:
    from typing_extensions import CapsuleType

CPU, CUDA = 1, 2
ON_HOST, ON_DEVICE = (CPU, 3), (CUDA, 13)  # With pinned and with managed memory.
NO_STREAM = -1

_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_BFLOAT = 4
READ_ONLY, IS_COPIED = 1, 2
_VERSION = 1, 0
# The keyword arguments of a consumer's request, newest first. A producer that predates one of them
# raises TypeError, which is the standard's way to detect that.
_REQUEST_OPTIONS: tuple[dict[str, Any], ...] = (
    {"max_version": _VERSION, "copy": False},
    {"max_version": _VERSION},
)

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        *(("data", ctypes.c_size_t), ("device_type", ctypes.c_int), ("device", ctypes.c_int)),
        *(("ndim", ctypes.c_int), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8)),
        *(("lanes", ctypes.c_uint16), ("shape", ctypes.POINTER(ctypes.c_int64))),
        *(("strides", ctypes.POINTER(ctypes.c_int64)), ("offset", ctypes.c_uint64)),
    )

    @property
    def dtype(self) -> DType:
        if (self.code, self.bits, self.lanes) == (_BFLOAT, 16, 1):
            return BFLOAT16
        if self.code not in _KINDS or self.bits % 8 or self.lanes != 1:
            raise TypeError(f"DLPack type {self.code} has no NumPy dtype: view it as integers")
        return np.dtype(f"{_KINDS[self.code]}{self.bits // 8}")


class _Versioned(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = (
        *(("major", ctypes.c_uint32), ("minor", ctypes.c_uint32), ("context", ctypes.c_void_p)),
        *(("deleter", ctypes.c_void_p), ("flags", ctypes.c_uint64), ("tensor", Tensor)),
    )


def _get_versioned(capsule: object) -> _Versioned | None:
    if _name(capsule) == b"dltensor":
        return None
    managed = _Versioned.from_address(_pointer(capsule, b"dltensor_versioned"))
    if managed.major != _VERSION[0]:  # The layout of the other fields is then unknown.
        raise BufferError(
            f"expected DLPack version {_VERSION[0]}.x, not {managed.major}.{managed.minor}"
        )
    return managed


def look_inside(capsule: object) -> tuple[Tensor, int]:
    """The tensor, valid while the capsule is alive, and its flags."""
    if (managed := _get_versioned(capsule)) is None:
        return Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    return managed.tensor, managed.flags


def request_capsule(producer: Any, stream: int | None) -> tuple[object, dict[str, Any]]:
    """Request a capsule without a copy. Return it and the options that `producer` accepted."""
    for options in _REQUEST_OPTIONS:
        with contextlib.suppress(TypeError):
            return producer.__dlpack__(stream=stream, **options), options
    return producer.__dlpack__(stream=stream), {}


def export(
    view: NDArray[Any], device: tuple[int, int], max_version: Any, *, is_copy: bool = False
) -> CapsuleType:
    """NumPy's own capsule for `view`, which it never reads, relabelled with the true device."""
    is_bfloat = view.dtype == BFLOAT16
    if not is_bfloat and (view.dtype.kind not in _KINDS.values() or is_extension_dtype(view.dtype)):
        raise BufferError(f"DLPack has no type for {type_name(view.dtype)}: export a view()")
    capsule = (view.view("u2") if is_bfloat else view).__dlpack__(max_version=max_version)
    tensor, _ = look_inside(capsule)
    tensor.device_type, tensor.device = device
    if is_bfloat:
        tensor.code = _BFLOAT
    if not view.size:
        tensor.data = 0
    if is_copy and (managed := _get_versioned(capsule)) is not None:
        managed.flags |= IS_COPIED
    return capsule
