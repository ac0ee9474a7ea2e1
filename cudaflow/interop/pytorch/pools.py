"""Making PyTorch's caching allocator serve a capture that PyTorch did not begin."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from ...ranges import RangeIndex
from ...runtime import Harmless, call, rt

# PyTorch keeps released pools until it empties its cache, which synchronizes the device. A capture
# has it do that once it has this much cached.
_CACHE_LIMIT = 256 << 20

# Until 2.13, an open private pool told the allocator of a capture. Those versions cannot use
# `open_empty_capture`: it would make random numbers fail in every other thread.
NEEDS_EMPTY_CAPTURE = torch.__version__ >= (2, 13)


@contextlib.contextmanager
def route_allocations(begin: Any, device: int, pool: object) -> Iterator[None]:
    """Send the allocations that the function `begin` selects to `pool`, and add a reference to it.

    Not `torch.cuda.MemPool`: its destructor synchronizes, and aborts the process in a capture.
    """
    begin(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


class PrivatePools:
    """The pools of one graph."""

    _has_released_pools: ClassVar[bool] = False

    def __init__(self, device: int) -> None:
        self._device = device
        self._pools: list[object] = []
        self._segments = RangeIndex[object]()
        self.were_used = True
        if PrivatePools._has_released_pools:
            PrivatePools._has_released_pools = False
            cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            if cached > _CACHE_LIMIT:
                with Harmless():
                    torch.cuda.empty_cache()

    @contextlib.contextmanager
    def route(self, begin: Any) -> Iterator[None]:
        pool = torch.cuda.graph_pool_handle()
        with route_allocations(begin, self._device, pool):
            self._pools.append(pool)
            yield

    def contains(self, address: int) -> bool:
        if not self._segments.overlapping(address, address + 1):
            # Not memory_snapshot(pool), which corrupts a reference count in PyTorch 2.11.
            for segment in torch.cuda.memory_snapshot():
                start, pool = segment["address"], segment["segment_pool_id"]
                self._segments.add(start, start + segment["total_size"], pool)
        return any(pool in self._pools for pool in self._segments.overlapping(address, address + 1))

    def release(self) -> None:
        PrivatePools._has_released_pools |= self.were_used
        for pool in self._pools:
            torch._C._cuda_releasePool(self._device, pool)


@contextlib.contextmanager
def open_empty_capture(stream: Any) -> Iterator[None]:
    """Keep a capture of PyTorch's own open on the otherwise unused `stream`.

    While one is open, the allocator asks CUDA whether the current stream is capturing. If it is,
    the allocator neither records nor queries events, either of which would invalidate our capture.
    """
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with Harmless(), torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="relaxed")
    try:
        # PyTorch warns of a graph with no node.
        action = "prepare", "PyTorch's allocator"
        native_graph = call(*action, rt.cudaStreamGetCaptureInfo, stream.cuda_stream)[2]
        call(*action, rt.cudaGraphAddEmptyNode, native_graph, [], 0)
        yield
    finally:
        with Harmless(), torch.cuda.stream(stream):
            # Synchronizing the device invalidates this capture too. Ours reports that.
            with contextlib.suppress(RuntimeError):
                graph.capture_end()
            del graph
