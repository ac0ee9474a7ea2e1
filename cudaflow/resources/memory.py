"""Arrays in device and pinned memory, and how NumPy sees them."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Never, Protocol, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..elements import DType, array_size, check_source_dtype, element_type, to_host_dtype, type_name
from ..errors import CaptureError
from ..interop import dlpack
from ..interop.arrays import refuse_strides
from ..ownership import Native, check_may_wait, get_capture_scopes, is_capturing
from ..runtime import OnDevice, call, check_allowed, is_allowed, rt
from ..values import LARGEST_SIZE, ShapeLike, integer, integers
from .address_tables import scan_array, store_pointers
from .addresses import index_allocation, publish_address
from .blocks import (
    DeviceBlock,
    PageableBlock,
    PinnedBlock,
    PointerAttributes,
    Region,
    copy_now,
    pointer_attributes,
)
from .device import DeviceLike, device_index
from .exports import Export, make_wait, numpy_view, viewed_block, wait_for
from .foreign import foreign_region
from .resource import Resource, StreamLike, lane_of

if TYPE_CHECKING:
    from typing_extensions import CapsuleType


class Memory(Resource[Region]):
    """A C-contiguous array that the GPU can use. Its contents start undefined."""

    __slots__ = ("_dtype", "_export", "_options", "_shape")

    def __init__(
        self, shape: ShapeLike, dtype: DTypeLike = "u1", device: DeviceLike = None
    ) -> None:
        raise TypeError("Memory is a base class: use DeviceMemory, PinnedMemory or ManagedMemory")

    def _adopt(self, region: Region, options: Any = None) -> Self:
        Resource.__init__(self, region, region.block.device)
        self._shape, self._dtype, self._options = region.shape, region.dtype, options
        self._export: Export | None = None
        return self

    @staticmethod
    def _measure(shape: ShapeLike, dtype: DTypeLike) -> tuple[int, tuple[int, ...], DType]:
        dimensions, element = integers(shape, "shape", 0, LARGEST_SIZE), element_type(dtype)
        return array_size(dimensions, element), dimensions, element

    @classmethod
    def from_numpy(cls, array: ArrayLike, *, device: DeviceLike = None, **options: Never) -> Self:
        """New memory with a copy of `array`, complete on return.

        It takes the constructor's keyword arguments.

        Raises:
            CaptureError: `stream` is capturing.
        """
        if (stream := options.get("stream")) is not None and lane_of(stream).capture() is not None:
            raise CaptureError(
                f"from_numpy() cannot use stream={stream!r} while it is capturing, because replays "
                "would not repeat the upload. Use stream.copy() to record it, or omit stream= to "
                "upload once."
            )
        if isinstance(array, np.ndarray) and (source := viewed_block(array)) is not None:
            wait_for(source, "the array")
        array = np.asarray(array)
        check_source_dtype(array.dtype)
        dtype = element_type(array.dtype)
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        memory = cls(array.shape, dtype, device, **options)
        region = memory._open()
        if region.block.uses:
            wait_for(region.block, memory)
        copy_now(region.handle, array.ctypes.data, region.nbytes, memory._device, memory)
        store_pointers(region, scan_array(array, region.handle))
        return memory

    def to_numpy(self) -> NDArray[Any]:
        """A copy on the host, made after the work that cudaflow queued on this memory.

        Raises:
            TypeError: The dtype contains bfloat16, and ml_dtypes is not installed.
        """
        return self._copy_to_host(to_host_dtype(self._open().dtype))

    def _copy_to_host(self, dtype: DType) -> NDArray[Any]:
        region = self._wait_until_readable()
        array = np.empty(region.shape, dtype)
        copy_now(array.ctypes.data, region.handle, region.nbytes, self._device, self)
        return array

    def _wait_until_readable(self) -> Region:
        region = self._open()
        check_may_wait("read", self)
        region.block.check_readable()
        wait_for(region.block, self)
        return region

    @property
    def handle(self) -> int:
        """Its address. A kernel argument or an uploaded table that has it retains the memory."""
        return self._publish_address()

    def _publish_address(self) -> int:
        """Return the address for user code. Every raw address leaves through this method."""
        region = self._open()
        region.block.address_was_read = True
        publish_address(region.block)
        if region.block.owns_memory:  # The captured work of any library may be about to use it.
            for scope in get_capture_scopes():
                scope.retain([region.block])
        return region.handle

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    @property
    def pointer_attributes(self) -> PointerAttributes:
        """What CUDA reports about its address."""
        return pointer_attributes(self._publish_address())

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError(f"{self!r} has no axis")
        return self._shape[0]

    def __bool__(self) -> bool:
        raise TypeError(f"{self!r} has no truth value: read it with to_numpy()")

    def __getitem__(self, rows: slice) -> Self:
        """A view of some rows. It keeps the memory alive, and is closed on its own."""
        region = self._open()
        if not isinstance(rows, slice):
            raise TypeError(f"Memory takes a slice of its first axis, as in [2:3], not {rows!r}")
        start, stop, step = rows.indices(len(self))
        if step != 1:
            raise ValueError(f"A view must be contiguous, so its step must be 1, not {step}")
        row_shape = region.shape[1:]
        offset = start * array_size(row_shape, region.dtype)
        return self._view(offset, (max(stop - start, 0), *row_shape), region.dtype)

    def view(self, dtype: DTypeLike | None = None, shape: ShapeLike | None = None) -> Self:
        """The same bytes with another dtype or shape. A new width with no shape gives one axis."""
        element = self._dtype if dtype is None else element_type(dtype)
        if shape is None:
            same_width = element.itemsize == self._dtype.itemsize
            shape = self._shape if same_width else self.nbytes // element.itemsize
        nbytes, dimensions, _ = self._measure(shape, element)
        if nbytes != self.nbytes:
            raise ValueError(f"{type_name(element)}{list(dimensions)} is not the size of {self!r}")
        if self._open().handle % element.alignment:
            raise ValueError(f"{self!r} is not aligned for {type_name(element)}")
        return self._view(0, dimensions, element)

    def _view(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Self:
        whole = self._open()
        nbytes = array_size(shape, dtype)
        part = Region(whole.block, whole.handle + offset, nbytes, shape, dtype, whole.readonly)
        return object.__new__(type(self))._adopt(part, self._options)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        raise TypeError(f"The host cannot reach {self!r}: to_numpy() makes a copy")

    def __dlpack_device__(self) -> tuple[int, int]:
        # Not DLPack's own types for pinned and managed memory, which PyTorch refuses.
        is_pinned = self._open().block.space == "pinned"
        return (dlpack.CPU, 0) if is_pinned else (dlpack.CUDA, self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType:
        """A capsule that keeps the memory alive. `stream` waits for the work queued on it.

        The host waits for that work instead if the result is a copy.

        Raises:
            BufferError: DLPack has no type for the dtype, or `dl_device` is neither the memory's
                device nor, with a copy, the host.
            CaptureError: A copy is requested inside a capture.
        """
        region, device, host = self._open(), self.__dlpack_device__(), (dlpack.CPU, 0)
        region.block.check_readable()
        target = device if dl_device is None else tuple(dl_device)
        if target != device and (copy is False or target != host):
            raise BufferError(
                f"dl_device must be {device} for {self!r}, or {host} for a copy, not {target} "
                f"with copy={copy}"
            )
        consumer = None if stream is None else integer(stream, "stream", -1, 2**64 - 1)
        if target == host and (copy or device != host):
            return dlpack.export(self._copy_to_host(region.dtype), host, max_version, is_copy=True)
        if consumer == 0:
            raise ValueError("DLPack does not allow stream=0: 1 is the legacy stream")
        if copy:
            region = self._copy_on_device(consumer)
        if consumer == dlpack.NO_STREAM:
            consumer = None
        elif device[0] == dlpack.CPU:
            wait_for(region.block, self)
        else:
            make_wait(consumer := consumer or rt.cudaStreamLegacy, region.block, self)
        view = numpy_view(region, Export(region.block, consumer))
        view.flags.writeable = not region.readonly  # An empty view does not inherit it.
        return dlpack.export(view, device, max_version, is_copy=bool(copy))

    def _copy_on_device(self, consumer: int | None) -> Region:
        if consumer and consumer > rt.cudaStreamLegacy and is_capturing((consumer, self._device)):
            raise CaptureError(
                f"Cannot export {self!r} with copy=True while stream {consumer:#x} is capturing, "
                "because replays would not repeat the copy. Copy the exported array instead."
            )
        source = self._wait_until_readable()
        block = DeviceBlock.allocate(source.nbytes, self._device, None)
        copy_now(block.handle, source.handle, source.nbytes, self._device, self)
        return Region(block, block.handle, source.nbytes, source.shape, source.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It waits for the work queued on the memory, since PyTorch ignores the `stream` entry.

        A consumer holds this object, so from now on the memory lasts as long as the object does.
        """
        region = self._open()
        region.block.check_readable()
        wait_for(region.block, self, frameworks=False)
        self._export = Export(region.block, rt.cudaStreamLegacy)
        return {
            **{"version": 3, "shape": region.shape, "strides": None, "stream": None},
            **{"typestr": region.dtype.str, "descr": region.dtype.descr},
            "data": (region.handle if region.nbytes else 0, region.readonly),
        }

    def _natives(self) -> tuple[Native, ...]:
        return (self._open().block,)

    def _details(self) -> str:
        return f"{type_name(self._dtype)}{list(self._shape)}"


class DeviceMemory(Memory):
    """An array on one GPU.

    With `stream=`, it is allocated and freed in that stream's order, so a loop that allocates and
    closes reuses the same bytes without waiting. In a capture it is allocated at once, and the
    graph holds it like any other buffer.
    """

    __slots__ = ()

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "u1",
        device: DeviceLike = None,
        *,
        stream: StreamLike | None = None,
    ) -> None:
        layout = self._measure(shape, dtype)
        lane = None if stream is None else lane_of(stream)
        index = lane.device if lane and device is None else device_index(device)
        if lane and lane.device != index:
            raise ValueError(f"Cannot allocate on device {index} with {stream!r}")
        block = DeviceBlock.allocate(layout[0], index, lane)
        self._adopt(Region(block, block.handle, *layout))

    if TYPE_CHECKING:

        @classmethod
        def from_numpy(
            cls,
            array: ArrayLike,
            *,
            device: DeviceLike = None,
            stream: StreamLike | None = None,
            **options: Never,
        ) -> Self:
            """New memory with a copy of `array`, complete on return."""


class HostVisibleMemory(Memory):
    """Memory that `np.asarray` wraps without a copy."""

    __slots__ = ()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """A view that keeps the memory alive. The work queued on it so far is waited for."""
        region = self._state or self._refuse()
        check_allowed(in_callback=True)
        host_dtype = to_host_dtype(region.dtype)
        index_allocation(region.block)  # For `array.ctypes.data` as a pointer argument.
        if is_allowed():
            wait_for(region.block, self)
        return np.array(numpy_view(region).view(host_dtype), dtype, copy=copy)


@attrs.frozen
class PinnedFlags:
    """How pinned memory was asked for. With unified addressing, CUDA maps all of it anyway."""

    portable: bool
    mapped: bool
    write_combined: bool


class PinnedMemory(HostVisibleMemory):
    """A page-locked host array. Copies with it are asynchronous, and kernels can reach it."""

    __slots__ = ()

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "u1",
        device: DeviceLike = None,
        *,
        portable: bool = True,
        mapped: bool = True,
        write_combined: bool = False,
    ) -> None:
        layout = self._measure(shape, dtype)
        flags = PinnedFlags(bool(portable), bool(mapped), bool(write_combined))
        bits = (
            flags.portable * rt.cudaHostAllocPortable
            | flags.mapped * rt.cudaHostAllocMapped
            | flags.write_combined * rt.cudaHostAllocWriteCombined
        )
        block = PinnedBlock.allocate(layout[0], device_index(device), bits)
        self._adopt(Region(block, block.handle, *layout), flags)

    if TYPE_CHECKING:

        @classmethod
        def from_numpy(
            cls,
            array: ArrayLike,
            *,
            device: DeviceLike = None,
            portable: bool = True,
            mapped: bool = True,
            write_combined: bool = False,
            **options: Never,
        ) -> Self:
            """New memory with a copy of `array`, complete on return."""

    @property
    def flags(self) -> PinnedFlags:
        flags: PinnedFlags = self._options
        return flags

    @property
    def device_address(self) -> int:
        """The address at which its device sees it."""
        address = self._publish_address()
        if not self.nbytes:
            return 0
        with OnDevice(self._device):
            return int(call("map", self, rt.cudaHostGetDevicePointer, address, 0))


class DLPackArray(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


type MemoryLike = Memory | NDArray[Any] | DLPackArray | CudaArray


def as_region(value: object, device: int) -> Region:
    """The region of anything that is accepted as memory, for work on `device`."""
    if isinstance(value, Memory):
        return value._open()
    if isinstance(value, Region):
        return value
    if not isinstance(value, np.ndarray):
        return foreign_region(value, device)
    array = np.asarray(value)  # A subclass, such as Numba's, may override the attributes.
    flags, address = array.flags, array.ctypes.data
    if not flags.c_contiguous:
        refuse_strides(array.shape, array.strides)
    if not array.dtype.isnative:
        raise TypeError(f"the array of {array.dtype} is not in this machine's byte order")
    dtype, block = element_type(array.dtype), None
    if not _is_allocated_by_numpy(array):
        block = viewed_block(array)
        if block is None and pointer_attributes(address).space != "pageable":
            return foreign_region(value, device)
    block = block or PageableBlock(array, device)
    return Region(block, address, array.nbytes, array.shape, dtype, not flags.writeable)


def _is_allocated_by_numpy(array: NDArray[Any]) -> bool:
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return base is None


def as_memory(value: object) -> object:
    """For users, who never see a region: an argument that `rebind` or a rebuild has moved."""
    if not isinstance(value, Region):
        return value
    return object.__new__(DeviceMemory if value.block.space == "device" else Memory)._adopt(value)
