"""One GPU, on which all graphed functions share streams and workspaces, and so take turns."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ...ownership import order
from ...runtime import call, rt
from .._fallback import NotReplayable
from .recording import CudaRecording
from .streams import StreamPool


class CudaBackend:
    def __init__(self, device: Any) -> None:
        self.device, self._streams = device, StreamPool(device.index)
        # One function's graphs are evicted when they take more than this.
        self.memory_limit = torch.cuda.get_device_properties(device).total_memory // 2
        self._last_handle: int | None = None
        # Another library's stream may be destroyed at any time, so an event stands for it.
        self._is_last_external = False
        self._event, self._captured_event = torch.cuda.Event(), torch.cuda.Event()
        self._capture_id: int | None = None

    def is_capturing(self) -> bool:
        return bool(torch._C._cuda_isCurrentStreamCapturing())

    @contextlib.contextmanager
    def use_main_stream(self) -> Iterator[None]:
        self.begin_replay(False)
        try:
            with (
                torch.cuda.device(self.device),
                self._streams.main.current(),
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield
        finally:
            self.end_replay(False)

    def _get_capture_id(self) -> int:
        handle = torch._C._cuda_getCurrentRawStream(self.device.index)
        return int(call("query", "PyTorch's stream", rt.cudaStreamGetCaptureInfo, handle)[1])

    def begin_replay(self, is_capturing: bool) -> None:
        index = self.device.index
        if is_capturing:
            if self._capture_id == self._get_capture_id():
                self._captured_event.wait(torch.cuda.current_stream(index))
            return
        handle = torch._C._cuda_getCurrentRawStream(index)
        if handle != self._last_handle or self._is_last_external:
            stream = torch.cuda.current_stream(index)
            if self._is_last_external:
                self._event.wait(stream)
            elif self._last_handle is not None:
                last_handle = self._last_handle or rt.cudaStreamLegacy
                order((last_handle, index), (handle or rt.cudaStreamLegacy, index))
            self._last_handle, self._is_last_external = handle, 0 != handle == stream.stream_id

    def end_replay(self, is_capturing: bool) -> None:
        if is_capturing:
            self._captured_event.record(torch.cuda.current_stream(self.device))
            self._capture_id = self._get_capture_id()
        elif self._is_last_external:
            self._event.record(torch.cuda.current_stream(self.device))

    def create_recording(self) -> CudaRecording:
        return CudaRecording(self.device, self._streams)

    def release_memory(self) -> None:
        # Graphs that have been dropped are destroyed at the next safe point, which this is.
        self._streams.main.synchronize()
        torch.cuda.empty_cache()


@functools.cache
def create_backend(index: int) -> CudaBackend:
    if torch.cuda.get_allocator_backend() != "native":
        raise NotReplayable("PYTORCH_CUDA_ALLOC_CONF selects another allocator than the native one")
    probe = torch.empty(1, device=index)
    if not torch.cuda.memory_allocated(probe.device):
        raise NotReplayable("PYTORCH_NO_CUDA_MEMORY_CACHING has disabled the caching allocator")
    return CudaBackend(torch.device("cuda", index))


def get_backend(device: Any) -> CudaBackend:
    """With None, return the current device's."""
    if device is None and not torch.cuda.is_available():
        raise NotReplayable("PyTorch has no GPU")
    return create_backend(torch.cuda.current_device() if device is None else device.index)
