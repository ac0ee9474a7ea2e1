"""Our memory, as other libraries see it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import CudaflowError
from ..interop.frameworks import FRAMEWORKS, TORCH
from ..interop.handles import stream_handle
from ..locks import Lock
from ..ownership import (
    UNKNOWN_PEER,
    Lane,
    Native,
    have_reached,
    is_capturing,
    raise_failures,
    wait_until,
)
from ..ranges import RangeIndex
from ..runtime import OnDevice, call, rt
from . import lanes
from .addresses import get_foreign_work
from .blocks import Block, Region

# Being here also keeps a block from the collector, which might finalize it before its export.
_exported = RangeIndex[tuple[int, Block]]()
_exported_lock = Lock(reentrant=True)
# By the `id` of each export: the streams that may be using it, and have not been marked yet.
_consumer_lanes: dict[int, set[Lane]] = {}


def exported_block(address: int) -> Block | None:
    """Our block at an address that has come back in another library's array."""
    with _exported_lock:
        return next((block for _, block in _exported.overlapping(address, address + 1)), None)


def _add_consumer_stream(address: int, stream: object) -> None:
    """Make the exports at `address` outlast the work that `stream` has when they are dropped."""
    with _exported_lock:
        for export_id, block in _exported.overlapping(address, address + 1):
            _consumer_lanes[export_id].add(
                lanes.borrow(stream_handle(stream), stream, block.device)
            )


class NumPyView:
    """The base of a NumPy array over a region."""

    def __init__(self, region: Region, owner: object) -> None:
        self.region, self.owner = region, owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (region.nbytes,),
            "typestr": "|u1",
            "data": (region.handle, region.readonly),
        }


def numpy_view(region: Region, owner: object = None) -> NDArray[Any]:
    """An array at the region's address, which keeps it and `owner` alive."""
    raw = np.asarray(NumPyView(region, owner)) if region.nbytes else np.empty(0, "u1")
    return raw.view(region.dtype).reshape(region.shape)


def viewed_block(array: NDArray[Any]) -> Block | None:
    """The block that a NumPy array is a view of, if it is ours."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    if isinstance(base, NumPyView):
        return base.region.block
    return None if base is None else exported_block(array.ctypes.data)


def _framework_lanes(device: int) -> Iterator[Lane]:
    for framework in FRAMEWORKS:
        if (stream := framework.current_stream(device)) is not None:
            yield lanes.borrow_briefly(stream, device)


def wait_for(block: Block, subject: object, *, frameworks: bool = True) -> None:
    """Block until the work queued on `block` is over, as far as cudaflow can know it."""
    pending = block.pending()
    for lane in _framework_lanes(block.device) if frameworks and block.exposed else ():
        if not is_capturing(lane.place):
            pending[lane.timeline] = lane.mark("wait for")
    foreign_pending = get_foreign_work().pending() if block.address_was_read else {}
    if pending or foreign_pending:
        wait_until(lambda: have_reached(pending) & have_reached(foreign_pending), None, subject)
    raise_failures(pending)


def make_wait(stream: int, block: Block, subject: object) -> None:
    """Order a consumer's stream after the work queued on `block`."""
    if is_capturing((stream, block.device)):
        # A capture cannot wait for work outside it, but the host can.
        wait_for(block, subject, frameworks=False)
        return
    for timeline, tick in block.pending().items():
        with timeline.lock, OnDevice(block.device):
            if (fence := timeline.fence_for(tick)) is not None:
                call("export", subject, rt.cudaStreamWaitEvent, stream, fence, 0)


def _get_legacy_stream(device: int) -> object:
    return rt.cudaStreamLegacy


class Export(Native):
    """Holds a block for another library. Its handle is the block.

    PyTorch and CuPy drop an array while their kernels on it are still queued, since their own
    allocators work in stream order. So the block stays until the streams that were current at the
    export and at the drop, and those given to `Tensor.record_stream`, have got that far.
    """

    __slots__ = ("_unmarked", "_was_dropped")

    holds_others = True

    def __init__(self, block: Block, consumer: int | None = None) -> None:
        super().__init__(block, block.device)
        self._was_dropped = False
        self._unmarked: set[Lane] = set()
        block.expose()
        TORCH.observe_record_stream(_add_consumer_stream)
        with _exported_lock:
            _consumer_lanes[id(self)] = self._unmarked
            _exported.add(block.handle, block.handle + block.nbytes, (id(self), block))
        self._unmarked.update(_framework_lanes(block.device))
        # An unknown stream might be destroyed at any time. The legacy one covers per-thread ones.
        has_framework = bool(self._unmarked)
        if consumer is not None and (consumer_stream := lanes.known(consumer)):
            self._unmarked.add(consumer_stream)
        elif consumer is not None:
            self._unmarked.add(lanes.legacy(block.device))
            if consumer not in (rt.cudaStreamLegacy, rt.cudaStreamPerThread):
                block.consumers = {**block.consumers, id(self): UNKNOWN_PEER}
            elif not has_framework:  # Otherwise it is taken for the framework's current stream.
                block.consumers = {**block.consumers, id(self): (_get_legacy_stream, block.device)}
        for lane in self._unmarked:
            if lane.place[0] != rt.cudaStreamLegacy and (recorder := lane.capture()) is not None:
                recorder.keep([block])

    @property
    def tethered(self) -> bool:
        return bool(self._unmarked)  # A stream cannot be marked while it is capturing.

    def destroy(self) -> None:
        block = self.handle
        with _exported_lock:
            _exported.discard(block.handle, block.handle + block.nbytes, (id(self), block))
            _consumer_lanes.pop(id(self), None)

    def is_unused(self) -> bool:
        if not self._was_dropped:
            block = self.handle
            block.consumers = {k: peer for k, peer in block.consumers.items() if k != id(self)}
            self._was_dropped = True
            try:
                self._unmarked.update(_framework_lanes(self.device))
            except CudaflowError:
                self._was_dropped = False
                raise
        for lane in list(self._unmarked):
            if (tick := lane.try_mark()) is not None:
                self.uses[lane.timeline] = tick
                self._unmarked.remove(lane)
        return not self._unmarked and super().is_unused()
