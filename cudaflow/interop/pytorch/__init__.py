"""PyTorch's tensors and streams, and its part in a capture."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...elements import DType, element_type
from ...runtime import SIMULATED, rt
from ..arrays import Array, Storage, refuse_strides
from ..framework import CaptureContext, CaptureParticipant, Framework
from .storages import TorchStorage


class Torch(Framework):
    name = "torch"
    _is_record_stream_observed = False

    @property
    def active(self) -> bool:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return getattr(cuda, "_initialized", False) and not SIMULATED

    def current_stream(self, device: int) -> object:
        return self.module._C._cuda_getCurrentRawStream(device) if self.active else None

    @staticmethod
    @functools.cache
    def _dtype(dtype: object) -> DType:
        try:
            return element_type(str(dtype).removeprefix("torch."))
        except TypeError:
            raise TypeError(f"{dtype} has no NumPy dtype: view the tensor as integers") from None

    def _storage(self, storage: Any) -> Storage:
        if storage.device.type not in ("cuda", "cpu"):
            raise TypeError(f"the tensor is on {storage.device}, which CUDA cannot reach")
        return TorchStorage(storage, self.current_stream)

    def describe(self, tensor: Any) -> Array:
        dtype, torch = tensor.dtype, self.module
        is_lazy = tensor.is_neg() or (dtype.is_complex and tensor.is_conj())
        if is_lazy or tensor.layout is not torch.strided:
            raise TypeError("the tensor is sparse, or a lazy conjugate or negation")
        if not tensor.is_contiguous():
            refuse_strides(tensor.shape, tensor.stride())
        try:
            # Not `tensor.data_ptr()`, which in a capture makes the graph retain it past any update.
            layout = torch._C.TensorBase.data_ptr(tensor), tuple(tensor.shape), self._dtype(dtype)
            # The storage, since `tensor.data = ...` would take the memory from under the tensor.
            return Array(tensor.untyped_storage(), self._storage, *layout)
        except RuntimeError as error:
            raise TypeError("the tensor is nested, or has no storage of its own") from error

    def _wrap(self, handle: int, device: int) -> Any:
        cuda, is_legacy = self.module.cuda, handle == rt.cudaStreamLegacy
        return cuda.default_stream(device) if is_legacy else cuda.ExternalStream(handle, device)

    def use(self, handle: int, device: int) -> Callable[[], None]:
        cuda = self.module.cuda
        previous, on_device = cuda.current_stream(device), cuda.device(device)

        def switch(stream: object = previous) -> None:
            with on_device:  # set_stream would leave the device changed.
                cuda.set_stream(stream)

        switch(self._wrapped(handle, device))
        return switch

    def join_capture(self, context: CaptureContext) -> CaptureParticipant:
        from .capture import TorchCapture  # It imports PyTorch.

        return TorchCapture(context, self.use)

    def prepare_for_callbacks(self, device: int, wait: Callable[[], None]) -> None:
        if hasattr(self.module, "accelerator") and not SIMULATED:  # It has been imported in full.
            from .gil import prevent_deadlocks

            prevent_deadlocks(device, wait)

    def observe_record_stream(self, observer: Callable[[int, Any], None]) -> None:
        """Call `observer(address, stream)` at each later `Tensor.record_stream`.

        PyTorch itself ignores the call for memory that its allocator does not own.
        """
        tensor_type = getattr(self.module, "Tensor", None)
        if tensor_type is None or self._is_record_stream_observed or SIMULATED:
            return
        self._is_record_stream_observed, original = True, tensor_type.record_stream

        @functools.wraps(original)
        def record_stream(tensor: Any, stream: Any) -> None:
            original(tensor, stream)
            if self.module._C._has_storage(tensor) and type(tensor) in plain_types:
                observer(tensor.untyped_storage().data_ptr(), stream)

        plain_types = tensor_type, self.module.nn.Parameter
        tensor_type.record_stream = record_stream
