"""CuPy's arrays and streams, and its part in a capture."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ..elements import element_type
from ..errors import CaptureError
from ..runtime import SIMULATED, OnDevice, rt
from .arrays import Array, Storage, refuse_strides
from .framework import CaptureContext, CaptureParticipant, Framework
from .patching import patch_class

# CuPy looks these up on the operands of a kernel that it is about to launch.
_LAUNCH_ATTRIBUTES = "__cupy_override_elementwise_kernel__", "__cupy_override_reduction_kernel__"


class _CuPyStorage(Storage):
    __slots__ = ()

    def is_orphan(self) -> bool:
        return sys.getrefcount(self.owner) <= 2  # Ours, and the argument's.


class _Lease:
    """Memory that a later array of the same size and stream may have, once this one has gone."""

    def __init__(self, memory: tuple[int, object], unused: list[tuple[int, object]]) -> None:
        self._memory, self._unused = memory, unused

    def __del__(self) -> None:
        self._unused.append(self._memory)


class _Handle:
    def __init__(self, handle: int) -> None:
        self.__cuda_stream__ = lambda: (0, handle)


class CuPy(Framework):
    name = "cupy"

    @property
    def active(self) -> bool:
        return hasattr(sys.modules.get("cupy"), "asnumpy") and not SIMULATED

    def current_stream(self, device: int) -> object:
        return self.module.cuda.get_current_stream(device) if self.active else None

    def describe(self, array: Any) -> Array:
        if not array.flags.c_contiguous:
            refuse_strides(array.shape, array.strides)
        address = array.data.ptr

        def create_storage(memory: Any) -> Storage:
            # The size of memory that came through DLPack can be less than the array's.
            nbytes = max(memory.size, address + array.nbytes - memory.ptr)
            return _CuPyStorage(memory, memory.ptr, nbytes, True, self.current_stream)

        return Array(
            array.data.mem, create_storage, address, array.shape, element_type(array.dtype)
        )

    def _wrap(self, handle: int, device: int) -> Any:
        cuda = self.module.cuda
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(_Handle(handle))
        return cuda.ExternalStream(handle, device)

    def use(self, handle: int, device: int) -> Callable[[], None]:
        previous = self.module.cuda.get_current_stream(device)
        with OnDevice(device):
            stream = self._wrapped(handle, device).__enter__()

        def restore() -> None:
            with OnDevice(device):
                stream.__exit__(None, None, None)
                previous.use()  # Leaving a stream's block forgets an earlier use().

        return restore

    def join_capture(self, context: CaptureContext) -> CaptureParticipant:
        return _CuPyCapture(context, self.module)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.captures: list[_CuPyCapture] = []
        self.default_allocator: object = None


_thread_state = _ThreadState()


def _get_tracked_attribute(array: Any, name: str) -> Any:
    """Replace `ndarray.__getattribute__`. Nearly every CuPy function reads its operands by it."""
    for capture in _thread_state.captures:
        capture.add_operand(array, name)
    return object.__getattribute__(array, name)


class _CuPyCapture:
    def __init__(self, context: CaptureContext, cupy: Any) -> None:
        self._context, self._cupy = context, cupy
        self._operands: dict[int, object] = {}
        self._private_addresses: set[int] = set()
        # Not a cupy.cuda.MemoryPool, whose split blocks are never freed once the pool has gone.
        self._free_lists: dict[tuple[int, int], list[tuple[int, object]]]
        self._free_lists = collections.defaultdict(list)
        self.has_operands = False
        context.until_destroyed.callback(self._free_lists.clear)
        context.until_destroyed.callback(self._operands.clear)

    @contextlib.contextmanager
    def track_thread(self) -> Iterator[None]:
        state, memory = _thread_state, self._cupy.cuda.memory
        captures = state.captures
        if not captures:
            state.default_allocator = memory._get_thread_local_allocator()
        captures.append(self)
        memory._set_thread_local_allocator(self._allocate)
        try:
            with patch_class(self._cupy.ndarray, "__getattribute__", _get_tracked_attribute):
                yield
        finally:
            captures.remove(self)  # Tasks may end their captures in any order.
            if captures is state.captures:  # Or another thread is ending the block.
                allocator = captures[-1]._allocate if captures else state.default_allocator
                memory._set_thread_local_allocator(allocator)

    def enter_stream(self, is_used: bool) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def discard(self) -> None:
        pass

    def _allocate(self, nbytes: int) -> object:
        cuda = self._cupy.cuda
        unused = self._free_lists[cuda.get_current_stream().ptr, nbytes]
        memory = unused.pop() if unused else self._context.allocate(nbytes)
        self._private_addresses.add(memory[0])
        owner, device = _Lease(memory, unused), self._context.device
        return cuda.MemoryPointer(cuda.UnownedMemory(memory[0], nbytes, owner, device), 0)

    def add_operand(self, array: Any, attribute: str) -> None:
        if (pointer := object.__getattribute__(array, "data")) is None:
            return  # It is being constructed.
        context, memory = self._context, pointer.mem
        stream = self._cupy.cuda.get_current_stream(context.device).ptr or rt.cudaStreamLegacy
        if attribute in _LAUNCH_ATTRIBUTES:
            try:
                context.check_work(stream, context.device, "a CuPy kernel")
            except CaptureError as error:  # CuPy's `hasattr` may swallow it.
                context.fail(str(error).rstrip("."))
        if not context.has_stream(stream, context.device):
            return
        self.has_operands = True
        if memory.ptr not in self._private_addresses:
            self._operands[id(memory)] = memory
        # Whether the plan is cached, the caller's or temporary, it is a local of this function.
        if attribute == "data" and (caller := sys._getframe(2)).f_code.co_name.startswith(
            "_exec_fft"
        ):
            plan = caller.f_locals.get("plan")
            self._operands[id(plan)] = plan
