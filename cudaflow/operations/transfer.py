"""Copies and fills."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ..elements import check_source_dtype, decode_scalar, scalar_bytes, snapshot
from ..errors import NotSupportedError
from ..ownership import Lane
from ..resources.address_tables import Pointer, find_copied_pointers, store_pointers
from ..resources.addresses import published_addresses
from ..resources.blocks import ANY_DIRECTION, Region
from ..resources.memory import as_region
from ..runtime import call, failure, rt
from ..values import record
from .builtin import fill_launch
from .kernel import BoundKernel
from .operation import Launcher, Operation
from .params import CopyParams, FillParams, direction

_STAGED_BYTES = 64 << 10


def _operand(value: object, what: str, device: int) -> Region:
    region = getattr(value, "_state", None)
    if type(region) is not Region:
        try:
            region = as_region(value, device)
            if region.dtype.kind == "V" and what == "src" and isinstance(value, np.ndarray):
                check_source_dtype(value.dtype)
        except (TypeError, ValueError) as error:
            error.args = (f"{what}: {error}",)
            raise
    if region.readonly and what == "dst":
        raise ValueError(f"dst: {region!r} is read-only")
    return region


def _same_layout(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    # A flat array may stand for any shape. (2, 3) for (3, 2) is more likely a mistake.
    a, b = (tuple(size for size in shape if size != 1) for shape in (a, b))
    return a == b or len(a) == 1 or len(b) == 1


@record
class Copy(Operation):
    kind = "copy"

    dst: Region
    src: Region

    @classmethod
    def create(cls, device: int, dst: object, src: object) -> Copy:
        to, of = _operand(dst, "dst", device), _operand(src, "src", device)
        if to.dtype is not of.dtype and to.dtype != of.dtype:
            raise TypeError(f"Cannot copy {of!r} to {to!r}: the dtypes differ; see view()")
        if to.shape != of.shape and not (
            to.nbytes == of.nbytes and _same_layout(to.shape, of.shape)
        ):
            raise ValueError(f"Cannot copy {of!r} to {to!r}: the shapes differ")
        if abs(to.handle - of.handle) < to.nbytes:
            raise ValueError(f"Cannot copy {of!r} to {to!r}: they overlap")
        copy = Copy(device, (to.block, of.block), to, of)
        if published_addresses or to.block.pointers or of.block.pointers:
            pointers = find_copied_pointers(to, of)
            if pointers or to.block.pointers:
                blocks = to.block, of.block, *(pointer.target for pointer in pointers)
                copy = TableCopy(device, blocks, to, of, pointers)
        if to.block.device == of.block.device == device:
            return copy
        # Between two devices, either one can do the work.
        if not (copy._is_peer and device in (to.block.device, of.block.device)):
            to.check_device(device)
            of.check_device(device)
        return copy

    @classmethod
    def revised(
        cls, old: Self | None, device: int, /, dst: object = None, src: object = None
    ) -> Copy:
        if old is not None:
            dst, src = old.dst if dst is None else dst, old.src if src is None else src
        return cls.create(device, dst, src)

    @property
    def _is_peer(self) -> bool:
        to, of = self.dst.block, self.src.block
        return to.device != of.device and to.space == of.space == "device"

    @property
    def blocks(self) -> bool:
        """Whether CUDA makes the caller wait for the stream. It stages only a small upload."""
        to, of = self.dst.block.space, self.src.block.space
        if to == "pageable" or (to == "pinned" and of in ("pinned", "pageable")):
            return bool(self.dst.nbytes)
        return of == "pageable" and self.dst.nbytes > _STAGED_BYTES

    @property
    def form(self) -> str:
        return "memcpy" if self.dst.nbytes else "empty"

    @property
    def params(self) -> CopyParams:
        return CopyParams(self.dst.nbytes, direction(self.src.block.space, self.dst.block.space))

    def moved(self, move: Callable[[Any], Any]) -> Copy:
        return self.create(self.device, move(self.dst), move(self.src))

    def obstacle(self, old: Self) -> str | None:
        for what, new, was in ("dst", self.dst, old.dst), ("src", self.src, old.src):
            if new.block.pooled != was.block.pooled:
                return f"a copy's {what} cannot change between DeviceMemory and other memory"
        return None

    def enqueue(self, lane: Lane) -> None:
        dst, src = self.dst, self.src
        if not dst.nbytes:
            return
        if dst.block.device != src.block.device and self._is_peer:
            ends = dst.handle, dst.block.device, src.handle, src.block.device
            call("queue", self, rt.cudaMemcpyPeerAsync, *ends, dst.nbytes, lane.handle)
        else:
            copy = rt.cudaMemcpyAsync
            (error,) = copy(dst.handle, src.handle, dst.nbytes, ANY_DIRECTION, lane.handle)
            if error:
                raise failure(error, copy, "queue", self)

    def _arguments(self) -> tuple[Any, ...]:
        if not self.dst.nbytes:
            return ()
        if self._is_peer:
            self._open_peer_pool()
        return self.dst.handle, self.src.handle, self.dst.nbytes, ANY_DIRECTION

    def _open_peer_pool(self) -> None:
        """A copy node, unlike a stream's copy, needs direct access to both ends."""
        peer = self.dst.block.device + self.src.block.device - self.device
        if not call("add", self, rt.cudaDeviceCanAccessPeer, self.device, peer):
            raise NotSupportedError(
                f"A graph on device {self.device} cannot reach device {peer}'s memory, since the "
                "two lack peer access. Copy on a stream, or through pinned memory."
            )
        access = rt.cudaMemAccessDesc()
        access.location.type = rt.cudaMemLocationType.cudaMemLocationTypeDevice
        access.location.id = self.device
        access.flags = rt.cudaMemAccessFlags.cudaMemAccessFlagsProtReadWrite
        pool = call("add", self, rt.cudaDeviceGetMemPool, peer)
        call("add", self, rt.cudaMemPoolSetAccess, pool, [access], 1)

    def __repr__(self) -> str:
        return f"a copy of {self.src!r} to {self.dst!r}"


@record
class TableCopy(Copy):
    """A copy that stores or overwrites addresses of cudaflow allocations."""

    pointers: Sequence[Pointer]

    def enqueue(self, lane: Lane) -> None:
        Copy.enqueue(self, lane)
        store_pointers(self.dst, self.pointers)

    def _arguments(self) -> tuple[Any, ...]:
        store_pointers(self.dst, self.pointers, is_recorded=True)
        return Copy._arguments(self)


@record
class Fill(Operation):
    """A memset, for elements of 1, 2 or 4 bytes."""

    kind = "fill"

    dst: Region
    value: Any
    element: bytes

    @staticmethod
    def create(device: int, dst: object, value: Any, *, once: bool = False) -> Fill:
        """With `once` it will never be updated, so its form may depend on the value."""
        region = _operand(dst, "dst", device)
        if region.block.space == "pageable":
            raise TypeError("dst: the GPU cannot reach a NumPy array; use its own fill()")
        if region.block.device != device:
            region.check_device(device)
        element = scalar_bytes(value, region.dtype)
        width, value = len(element), snapshot(value)
        is_memset = width in (1, 2, 4) and not region.handle % width
        if is_memset or not region.nbytes or (once and element == element[:1] * width):
            return Fill(device, (region.block,), region, value, element)
        launch = fill_launch(region, element, device)
        return WideFill(device, launch.natives, region, value, element, launch)

    @classmethod
    def revised(
        cls, old: Self | None, device: int, /, dst: object = None, value: Any = None
    ) -> Fill:
        if old is not None:
            dst, value = old.dst if dst is None else dst, old.value if value is None else value
        return Fill.create(device, dst, value)

    @property
    def form(self) -> str:
        return "memset" if self.dst.nbytes else "empty"

    @property
    def params(self) -> FillParams:
        value = decode_scalar(self.element, self.dst.dtype)
        return FillParams(self.dst.nbytes, len(self.element), value)

    def moved(self, move: Callable[[Any], Any]) -> Fill:
        return self.create(self.device, move(self.dst), self.value)

    def enqueue(self, lane: Lane) -> None:
        dst, element = self.dst, self.element
        if not dst.nbytes:
            return
        if element == element[:1] * len(element):
            (error,) = rt.cudaMemsetAsync(dst.handle, element[0], dst.nbytes, lane.handle)
            if error:
                raise failure(error, rt.cudaMemsetAsync, "queue", self)
            return
        # The runtime can set elements wider than a byte only through a graph.
        launcher = lane.launchers.get(Fill)
        if launcher is None:
            launcher = lane.launchers[Fill] = Launcher.create(self)
        self.set_in(launcher.handle, launcher.node)
        call("queue", self, rt.cudaGraphLaunch, launcher.handle, lane.handle)

    def _arguments(self) -> tuple[Any, ...]:
        if not self.dst.nbytes:
            return ()
        width = len(self.element)
        params = rt.cudaMemsetParams()
        params.dst, params.value = self.dst.handle, int.from_bytes(self.element, "little")
        params.elementSize, params.width, params.height = width, self.dst.nbytes // width, 1
        return (params,)

    def __repr__(self) -> str:
        return f"a fill of {self.dst!r}"


@record
class WideFill(Fill):
    """A fill by a kernel."""

    form = "kernel"

    launch: BoundKernel

    def enqueue(self, lane: Lane) -> None:
        self.launch.enqueue(lane)

    def add_to(self, graph: Any, dependencies: list[Any]) -> Any:
        return self.launch.add_to(graph, dependencies)

    def set_on(self, node: Any, old: Self | None) -> None:
        self.launch.set_on(node, self.launch)

    def set_in(self, executable: Any, node: Any) -> None:
        self.launch.set_in(executable, node)
