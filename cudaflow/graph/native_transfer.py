"""One-dimensional memcpy and memset nodes, described by raw addresses."""

from __future__ import annotations

from typing import Any

import attrs

from ..errors import InvalidValueError, NotSupportedError
from ..operations.footprint import Span
from ..runtime import call, rt
from .describe import native_params
from .tree import Slot


@attrs.frozen
class NativeCopy:
    dst: int
    src: int
    nbytes: int
    # A cudaMemcpyKind.
    direction: Any

    @property
    def spans(self) -> tuple[Span, ...]:
        return _make_span(self.dst, self.nbytes, True), _make_span(self.src, self.nbytes, False)

    def make_placeholder(self, dst: int) -> NativeCopy:
        """Return a one-byte copy to `dst`. It keeps `src`, whose memory type cannot change."""
        return NativeCopy(dst, self.src, 1, self.direction)

    def set_in(self, executable: Any, node: Any) -> None:
        set_params = rt.cudaGraphExecMemcpyNodeSetParams1D
        params = self.dst, self.src, self.nbytes, self.direction
        call("update", "a copy node", set_params, executable, node, *params)


@attrs.frozen
class NativeFill:
    dst: int
    value: int
    element_size: int
    element_count: int

    @property
    def spans(self) -> tuple[Span, ...]:
        return (_make_span(self.dst, self.element_size * self.element_count, True),)

    def make_placeholder(self, dst: int) -> NativeFill:
        """Return a fill of one element at `dst`."""
        return NativeFill(dst, self.value, self.element_size, 1)

    def set_in(self, executable: Any, node: Any) -> None:
        params = rt.cudaMemsetParams()
        params.dst, params.value, params.elementSize = self.dst, self.value, self.element_size
        params.width, params.height = self.element_count, 1
        call("update", "a fill node", rt.cudaGraphExecMemsetNodeSetParams, executable, node, params)


type NativeTransfer = NativeCopy | NativeFill


def _make_span(address: int, nbytes: int, writes: bool) -> Span:
    return Span(address, address + nbytes, writes, f"{nbytes:,} bytes at {address:#x}")


def read_transfer(slot: Slot) -> NativeTransfer | None:
    """Query a node's parameters. Return None unless it is a 1-D memcpy or memset of raw memory."""
    try:
        return _read_params(slot)
    except (InvalidValueError, NotSupportedError):
        return None  # The runtime's structs cannot describe every node that the driver can add.


def _read_params(slot: Slot) -> NativeTransfer | None:
    if slot.form == "memset" and (fill := native_params(slot, "MemsetNode")).height == 1:
        return NativeFill(int(fill.dst), fill.value, fill.elementSize, fill.width)
    if slot.form != "memcpy":
        return None
    copy = native_params(slot, "MemcpyNode")
    dst, src = int(copy.dstPtr.ptr), int(copy.srcPtr.ptr)  # Null for a CUDA array.
    offsets = (getattr(position, axis) for position in (copy.dstPos, copy.srcPos) for axis in "xyz")
    if copy.extent.height * copy.extent.depth != 1 or any(offsets) or not (dst and src):
        return None
    return NativeCopy(dst, src, copy.extent.width, copy.kind)
