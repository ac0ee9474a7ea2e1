"""The cuBLAS workspaces and cuFFT plans that PyTorch caches, and may free under a graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from ...locks import Lock
from .pools import route_allocations

_UNLIMITED_PLAN_COUNT = 2**31 - 1


class WorkspacePool:
    """A pool for cuBLAS workspaces that is never released.

    PyTorch caches a workspace for each thread and stream, and frees them all at times, as for
    `reduce-overhead`. Memory that is freed here can only become the same stream's next workspace.
    """

    def __init__(self, device: int) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def allocate(self) -> None:
        """Allocate the workspaces of this thread and the current stream, which is not capturing."""
        begin = torch._C._cuda_beginAllocateCurrentStreamToPool
        with (
            route_allocations(begin, self._device, self._pool),
            torch.autocast("cuda", None, False),
        ):
            for dtype in torch.float32, torch.float16:
                matrix = torch.zeros((16, 16), dtype=dtype, device=self._device)
                torch.mm(matrix, torch.addmm(matrix[0], matrix, matrix))

    def release_if_empty(self) -> bool:
        """After one `allocate`: release the pool if PyTorch kept nothing, and return whether so."""
        if is_empty := torch._C._cuda_checkPoolLiveAllocations(self._device, self._pool, set()):
            torch._C._cuda_releasePool(self._device, self._pool)
        return bool(is_empty)


@functools.cache
def get_workspace_pool(device: int) -> WorkspacePool:
    return WorkspacePool(device)


@attrs.define
class _PlanCacheState:
    """What the program has asked of a device's plan cache while graphs are using its plans."""

    max_size: int
    graph_count: int = 0
    needs_clear: bool = False


_plan_lock = Lock(reentrant=True)
_plan_caches: dict[int, _PlanCacheState] = {}


@contextlib.contextmanager
def retain_fft_plans(device: int) -> Iterator[None]:
    """Postpone every eviction from the device's plan cache. PyTorch cannot retain a single plan."""
    with _plan_lock:
        _intercept_plan_cache()
        if device not in _plan_caches:
            _plan_caches[device] = _PlanCacheState(torch._cufft_get_plan_cache_max_size(device))
            torch._cufft_set_plan_cache_max_size(device, _UNLIMITED_PLAN_COUNT)
        state = _plan_caches[device]
        state.graph_count += 1
    try:
        yield
    finally:
        with _plan_lock:
            state.graph_count -= 1
            if not state.graph_count:
                del _plan_caches[device]
                torch._cufft_set_plan_cache_max_size(device, state.max_size)
                if state.needs_clear:
                    torch._cufft_clear_plan_cache(device)


@functools.cache
def _intercept_plan_cache() -> None:
    def clear(cache: Any) -> None:
        with _plan_lock:
            if state := _plan_caches.get(cache.device_index):
                state.needs_clear = True
            else:
                torch._cufft_clear_plan_cache(cache.device_index)

    def get_max_size(cache: Any) -> int:
        state = _plan_caches.get(cache.device_index)
        return state.max_size if state else torch._cufft_get_plan_cache_max_size(cache.device_index)

    def set_max_size(cache: Any, size: int) -> None:
        with _plan_lock:
            # PyTorch rejects a negative size.
            if size >= 0 and (state := _plan_caches.get(cache.device_index)):
                state.max_size = size
            else:
                torch._cufft_set_plan_cache_max_size(cache.device_index, size)

    cache_type = torch.backends.cuda.cuFFTPlanCache
    cache_type.clear, cache_type.max_size = clear, property(get_max_size, set_max_size)
