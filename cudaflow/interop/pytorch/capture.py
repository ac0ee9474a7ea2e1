"""PyTorch's part in one of cudaflow's captures."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from ...runtime import rt
from ..framework import CaptureContext
from . import pools
from .library_state import WorkspacePool, get_workspace_pool, retain_fft_plans
from .storages import StorageSet
from .tracking import OperandSet, OperatorTraits, track_operators

# With the cudaMallocAsync back end: the results of each graph that has never been launched. They
# have no memory yet, and PyTorch would abort the process when it failed to free them.
_unallocated_results: dict[object, list[Any]] = {}


class TorchCapture:
    """Everything but the thread's pool and the dispatch mode waits for PyTorch's first work."""

    device_type = "cuda"
    # Whether PyTorch caches cuBLAS workspaces. Later versions allocate one in each operator.
    _caches_workspaces: ClassVar[bool | None] = None

    def __init__(
        self, context: CaptureContext, set_stream: Callable[[int, int], Callable[[], None]]
    ) -> None:
        self._context, self._device, self._set_stream = context, context.device, set_stream
        # The other back end, cudaMallocAsync, makes allocation nodes, and has one pool at a time.
        self._has_pools = torch.cuda.get_allocator_backend() == "native"
        self._pools = pools.PrivatePools(self._device)
        self.operands = OperandSet(self._pools.contains if self._has_pools else lambda _: False)
        self.has_operands = self._is_announced = self._has_fft_plans = False
        self._routed_streams: set[int] = set()
        self._private_streams: dict[tuple[int, int, str], int] = {}
        context.until_destroyed.callback(self._pools.release)
        context.until_end.callback(self._retain_operands)

    @contextlib.contextmanager
    def track_thread(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._has_pools:  # Compiled code allocates before any operator is dispatched.
                begin = torch._C._cuda_beginAllocateCurrentThreadToPool
                stack.enter_context(self._pools.route(begin))
            stack.enter_context(track_operators(self))
            yield

    @contextlib.contextmanager
    def enter_stream(self, is_used: bool) -> Iterator[None]:
        if is_used:  # Freeing a block that has been used on it records an event there.
            self._announce()
        # A cached cast of a weight would be stale at a replay, or not yet computed outside the
        # graph, branch or body that made it.
        torch.clear_autocast_cache()
        try:
            yield
        finally:
            torch.clear_autocast_cache()

    def discard(self) -> None:
        self._pools.were_used = False

    def _get_stream(self, device: int) -> int:
        return torch._C._cuda_getCurrentRawStream(device) or rt.cudaStreamLegacy  # type: ignore[no-any-return]

    def _announce(self) -> None:
        """Tell the allocator that a capture is open."""
        if pools.NEEDS_EMPTY_CAPTURE and self._has_pools and not self._is_announced:
            self._is_announced = True
            handle = self._context.create_private_stream(self._get_stream(self._device), "empty")
            stream = torch.cuda.ExternalStream(handle, self._device)
            self._context.until_end.enter_context(pools.open_empty_capture(stream))

    def admit(self, device: int | None, work: object | None) -> bool:
        device = torch.cuda.current_device() if device is None else device
        stream = self._get_stream(device)
        if stream in self._private_streams.values():
            return True
        if work is not None:
            self._context.check_work(stream, device, work)
        if not self._context.has_stream(stream, device):
            return False
        self.has_operands = True
        self._announce()
        self._route_stream(stream)
        return True

    def _route_stream(self, stream: int) -> None:
        """Route the current `stream` too, since autograd allocates in a thread of its own."""
        if stream not in self._routed_streams and (self._has_pools or not self._routed_streams):
            self._routed_streams.add(stream)
            begin = torch._C._cuda_beginAllocateCurrentStreamToPool
            self._context.until_end.enter_context(self._pools.route(begin))

    def add_host_result(self, tensor: Any) -> None:
        self.operands.add([tensor])
        # It may outlive the graph, and its stream must stay out of captures until it is freed.
        key = self._get_stream(self._device), threading.get_ident(), "transfer"
        if key in self._private_streams:
            owner = self._context.get_stream_owner(self._private_streams[key])
            weakref.finalize(tensor.untyped_storage(), id, owner).atexit = False

    def prepare_operator(
        self, traits: OperatorTraits, is_transfer: bool
    ) -> contextlib.AbstractContextManager[object]:
        if traits.uses_fft and not self._has_fft_plans:
            self._has_fft_plans = True
            self._context.until_destroyed.enter_context(retain_fft_plans(self._device))
        if self._has_pools and self._get_stream(self._device) not in self._private_streams.values():
            # The workspace belongs to the stream, so a private stream gives the graph its own.
            if traits.uses_blas and TorchCapture._caches_workspaces is not False:
                return self._use_private_stream("blas")
            # Freeing a pinned tensor records an event on each stream that has copied it, even if
            # that stream is in a later capture by then.
            if is_transfer:
                return self._use_private_stream("transfer")
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _use_private_stream(self, purpose: str) -> Iterator[None]:
        stream = self._get_stream(self._device)
        key = stream, threading.get_ident(), purpose
        if is_new := key not in self._private_streams:
            self._private_streams[key] = self._context.create_private_stream(stream, purpose)
        private_stream = self._private_streams[key]
        restore_stream = self._set_stream(private_stream, self._device)
        try:
            if is_new:
                if purpose == "blas":
                    self._allocate_workspace()
                self._route_stream(private_stream)
            with self._context.redirect(stream, private_stream):
                yield
        finally:
            restore_stream()

    def _allocate_workspace(self) -> None:
        is_first = TorchCapture._caches_workspaces is None
        pool = WorkspacePool(self._device) if is_first else get_workspace_pool(self._device)
        pool.allocate()
        torch.cuda.current_stream(self._device).synchronize()
        if is_first:
            TorchCapture._caches_workspaces = not pool.release_if_empty()

    def _retain_operands(self) -> None:
        if not self._has_pools and self.operands.results:
            _unallocated_results[key := object()] = list(self.operands.results)
            self._context.launch_checks.append(lambda: _unallocated_results.pop(key, None))
        if keys := self.operands.take_keys():
            self._context.launch_checks.append(StorageSet(keys, self._device).prepare)
