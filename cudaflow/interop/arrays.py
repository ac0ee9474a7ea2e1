"""What another library's array is, from DLPack or `__cuda_array_interface__`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from ..elements import DType, array_size, element_type
from ..runtime import rt
from . import dlpack


class Storage:
    """An allocation of another library's. Holding this object keeps it alive."""

    __slots__ = ("address", "current_stream", "nbytes", "needs_host_wait", "on_device", "owner")

    def __init__(
        self,
        owner: Any,
        address: int,
        nbytes: int,
        on_device: bool,
        current_stream: Callable[[int], object] = lambda device: None,
        needs_host_wait: Callable[[], bool] = lambda: False,
    ) -> None:
        self.owner, self.address, self.nbytes, self.on_device = owner, address, nbytes, on_device
        # The stream on a device that its library works on now, if it tells.
        self.current_stream = current_stream
        # Whether its library may access it outside that stream.
        self.needs_host_wait = needs_host_wait

    def covers(self, address: int, nbytes: int) -> bool:
        return 0 <= address - self.address <= self.nbytes - nbytes

    def is_orphan(self) -> bool:
        """Whether nothing else holds it, so that its library would have used it again by now."""
        return False

    def prepare(self, stream: int) -> None:
        """Get ready for work on `stream`, or refuse it."""


class Array(NamedTuple):
    """A C-contiguous array. Arrays with the same `owner` object have the same `storage(owner)`."""

    owner: object
    storage: Callable[[Any], Storage]
    address: int
    shape: tuple[int, ...]
    dtype: DType
    readonly: bool = False


def refuse_strides(shape: Sequence[int], strides: Sequence[int]) -> NoReturn:
    raise ValueError(
        f"the array of shape {tuple(shape)} with strides {tuple(strides)} is not C-contiguous"
    )


def _check_strides(shape: Sequence[int], strides: Sequence[int] | None, step: int) -> None:
    if not strides or 0 in shape:
        return
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step:
            refuse_strides(shape, strides)
        step *= size


def _get_interface_stream(value: object) -> object:
    """Return the stream that `__cuda_array_interface__` names, or None."""
    try:
        return value.__cuda_array_interface__.get("stream")  # type: ignore[attr-defined]
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        return None  # It has no interface, or none for this dtype or device.


def _get_stream_or_legacy(value: object) -> object:
    # Numba's interface names no stream while its kernels run on the legacy stream.
    return _get_interface_stream(value) or rt.cudaStreamLegacy


class _Capsule(Storage):
    __slots__ = ()

    def prepare(self, stream: int) -> None:
        if self.on_device:
            producer, _, options = self.owner
            producer.__dlpack__(stream=stream, **options)  # The producer makes the stream wait.


def _from_dlpack(value: Any) -> Array:
    kind = int(value.__dlpack_device__()[0])
    on_device = kind in dlpack.ON_DEVICE
    if not on_device and kind not in dlpack.ON_HOST:
        raise TypeError(f"the array is on DLPack device type {kind}, which CUDA cannot reach")
    # The stream comes later, in `prepare`. JAX would take the standard's -1 for a handle.
    is_jax = type(value).__module__.partition(".")[0] in ("jax", "jaxlib")
    stream = dlpack.NO_STREAM if on_device and not is_jax else None
    capsule, options = dlpack.request_capsule(value, stream)
    tensor, flags = dlpack.look_inside(capsule)
    if flags & dlpack.IS_COPIED:
        raise BufferError(
            f"{type(value).__name__} exported a DLPack copy instead of its own memory, so writes "
            "would be lost and later reads would be stale"
        )
    # JAX arrays are immutable, but their unversioned capsules have no flag for that.
    readonly = is_jax or bool(flags & dlpack.READ_ONLY)
    shape, dtype = tuple(tensor.shape[: tensor.ndim]), tensor.dtype
    _check_strides(shape, tensor.strides and tensor.strides[: tensor.ndim], 1)
    address, nbytes = tensor.data + tensor.offset, array_size(shape, dtype)

    def storage(owner: object) -> Storage:
        if readonly:
            return _Capsule(owner, address, nbytes, on_device)
        return _Capsule(
            owner,
            address,
            nbytes,
            on_device,
            lambda device: _get_interface_stream(value),
            lambda: _get_interface_stream(value) is None,
        )

    return Array((value, capsule, options), storage, address, shape, dtype, readonly)


def _from_interface(value: Any, interface: dict[str, Any]) -> Array:
    typestr, fields = interface["typestr"], interface.get("descr") or []
    # Not np.dtype(fields), which would turn a record's padding into fields.
    is_record = any(field[0] for field in fields)
    dtype = np.lib.format.descr_to_dtype(fields if is_record else typestr)
    if not dtype.isnative or interface.get("mask") is not None:
        raise TypeError("the array is masked, or not in this machine's byte order")
    shape, (address, readonly) = tuple(interface["shape"]), interface["data"]
    _check_strides(shape, interface.get("strides"), dtype.itemsize)

    def storage(owner: object) -> Storage:
        return Storage(
            owner,
            address or 0,
            array_size(shape, dtype),
            True,
            lambda device: _get_stream_or_legacy(value),
            lambda: not readonly and _get_interface_stream(value) is None,
        )

    return Array((value,), storage, address or 0, shape, element_type(dtype), readonly)


def _from_numpy(value: NDArray[Any]) -> Array:
    """Describe an array over pinned or managed memory, which the host may access at any time."""
    array = np.asarray(value)
    # A slice of a Numba array has no interface of its own.
    producer: object = value
    while isinstance(producer, np.ndarray) and not hasattr(producer, "__cuda_array_interface__"):
        producer = producer.base

    def storage(owner: object) -> Storage:
        extent = array.ctypes.data, array.nbytes
        return Storage(
            owner, *extent, False, lambda device: _get_stream_or_legacy(producer), lambda: True
        )

    layout = array.ctypes.data, array.shape, element_type(array.dtype)
    return Array((value,), storage, *layout, not array.flags.writeable)


def from_protocol(value: Any) -> Array:
    """DLPack comes first: it has bfloat16, and its capsule keeps the memory whatever happens."""
    if isinstance(value, np.ndarray):
        return _from_numpy(value)
    if hasattr(value, "__dlpack_device__"):
        return _from_dlpack(value)
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _from_interface(value, interface)
    raise TypeError(f"expected memory or an array, not {type(value).__name__}")
