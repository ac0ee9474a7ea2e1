"""Finding the storages that a capture's operators use, and that its private pools do not own."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import attrs
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ...runtime import Harmless
from ..patching import patch_class
from .storages import StorageKey, get_storage_key, is_orphan

# The ATen operators that call cuBLAS, themselves or through others.
_BLAS_OPERATORS = re.compile(
    "(?<!ga)mm|mv|dot|matmul|linear|linalg|rnn|lstm|gru|conv|addr|dist|solve|cholesky|lu_unpack|"
    "geqrf|ormqr|multi_head_attention|transformer|householder"
)
# Namespaces whose operators have no kernel to look into, or that run on streams of their own.
_OPAQUE_NAMESPACES = re.compile("prim$|profiler|c10d|symm_mem")
_NATIVE_SOURCE = re.compile(r"^CUDA: .*\.(cpp|cc|cu):", re.MULTILINE)
_BELOW_PYTHON = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
# Compiled code allocates without an operator. This many recent storages of at least this size are
# rechecked, so that its temporaries do not accumulate.
_RECENT_COUNT, _RECENT_MIN_BYTES = 64, 64 << 10


@attrs.frozen
class OperatorTraits:
    is_view: bool = False
    # Whether it is made of other operators, or is an extension's that may call some.
    is_composite: bool = False
    is_extension: bool = False
    # Whether each result is newly allocated, or else is one of the arguments.
    allocates_results: bool = False
    uses_blas: bool = False
    uses_fft: bool = False


@functools.cache
def get_traits(op: Any) -> OperatorTraits:
    if not isinstance(op, torch._ops.OpOverload):
        return OperatorTraits()  # A higher-order operator.
    if not torch._C._dispatch_has_kernel(op.name()):
        return OperatorTraits(is_view=True)  # A query of a subclass's metadata, such as `dim`.
    if _OPAQUE_NAMESPACES.search(op.namespace):
        return OperatorTraits()
    if op.namespace != "aten":
        # A C++ kernel may call cuBLAS itself. A Python one does so through other operators.
        is_native = bool(_NATIVE_SOURCE.search(torch._C._dispatch_dump(op.name())))
        return OperatorTraits(is_extension=True, uses_blas=is_native)
    name, has_kernel = op.overloadpacket.__name__, torch._C._dispatch_has_kernel_for_dispatch_key
    is_composite = has_kernel(op.name(), "CompositeImplicitAutograd")
    return OperatorTraits(
        is_view=op.is_view and not is_composite,
        is_composite=is_composite,
        allocates_results=not any(result.alias_info for result in op._schema.returns),
        uses_blas=not is_composite and bool(_BLAS_OPERATORS.search(name)),
        uses_fft=name.startswith("_fft_"),
    )


def may_use_blas(op: Any) -> bool:
    """Return whether `op`, or an operator that it calls, may call cuBLAS."""
    traits = get_traits(op)
    is_blas_composite = traits.is_composite and bool(_BLAS_OPERATORS.search(op.name()))
    return traits.uses_blas or traits.is_extension or is_blas_composite


def tensors_in(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def is_wrapper_type(tensor_type: Any) -> bool:
    return tensor_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def iter_storages(tensors: Iterable[Any]) -> Iterator[Any]:
    for tensor in tensors:
        if parts := _SPARSE_PARTS.get(tensor.layout):
            yield from (getattr(tensor, part)().untyped_storage() for part in parts)
        elif torch._C._has_storage(tensor) and not (
            is_wrapper_type(type(tensor)) or tensor._is_zerotensor()
        ):
            yield tensor.untyped_storage()


class OperandSet:
    """The storages that a graph must retain. `is_private(address)` may be slow."""

    def __init__(self, is_private: Callable[[int], bool]) -> None:
        self._is_private = is_private
        self._keys: dict[StorageKey, None] = {}
        self._private_addresses = {0}
        # The new storages that are still alive.
        self.results: weakref.WeakSet[Any] = weakref.WeakSet()
        self._recent: collections.deque[StorageKey] = collections.deque(maxlen=_RECENT_COUNT)

    def add(self, tensors: Iterable[Any]) -> None:
        for key in map(get_storage_key, iter_storages(tensors)):
            if key[1] not in self._private_addresses and key not in self._keys:
                self._keys[key] = None
                if key[2] >= _RECENT_MIN_BYTES:
                    self._release_temporaries()
                    self._recent.append(key)

    def mark_private(self, tensors: Iterable[Any]) -> None:
        """Note new tensors, whose memory the pools keep for the graph and reuse within it."""
        for storage in iter_storages(tensors):
            self._private_addresses.add(storage.data_ptr())
            self.results.add(storage)

    def _release_temporaries(self) -> None:
        for key in [key for key in self._recent if is_orphan(key[0])]:
            self._recent.remove(key)
            if self._is_private(key[1]):
                del self._keys[key]
                self._private_addresses.add(key[1])

    def take_keys(self) -> list[StorageKey]:
        """Return the storages, except those that were resized away from a pool's memory."""
        keys, self._keys = self._keys, {}
        self._recent.clear()
        return [k for k in keys if get_storage_key(k[0]) == k or not self._is_private(k[1])]


class TrackedCapture(Protocol):
    """What the tracker needs from a capture."""

    device_type: str
    operands: OperandSet

    def admit(self, device: int, work: object | None) -> bool:
        """Return whether the current stream is in the capture. Raise if `work` is not allowed."""

    def add_host_result(self, tensor: Any) -> None:
        """Retain a host tensor that an admitted operator has returned."""

    def prepare_operator(
        self, traits: OperatorTraits, is_transfer: bool
    ) -> contextlib.AbstractContextManager[object]:
        """Return the block in which to run an operator that has been admitted."""


def _call_operator(mode: Any, op: Any, tensors: list[Any], args: Any, kwargs: Any) -> Any:
    traits = get_traits(op)
    if not (tensors and (traits.is_composite or traits.is_extension)):
        return op(*args, **kwargs)
    parameters = zip(op._schema.arguments, args, strict=False)
    if any(str(p.type) == "Tensor" and not isinstance(arg, torch.Tensor) for p, arg in parameters):
        return op(*args, **kwargs)  # `redispatch` does not accept a number for a tensor.
    # With the mode active, so that the operators that it calls are tracked too.
    keys = functools.reduce(operator.or_, map(torch._C._dispatch_keys, tensors))
    with push_mode(mode):
        return op.redispatch(keys & _BELOW_PYTHON, *args, **kwargs)


def _dispatch(mode: Any, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
    kwargs, traits, capture = kwargs or {}, get_traits(op), mode.capture
    if any(map(is_wrapper_type, types)) and isinstance(op, torch._ops.OpOverload):
        return NotImplemented  # The subclass runs first, and its inner operators come back here.
    if traits.is_view:
        return op(*args, **kwargs)
    tensors = list(tensors_in([*args, *kwargs.values()]))
    devices = {tensor.device for tensor in tensors}
    if isinstance(target := kwargs.get("device"), torch.device):
        devices.add(target)
    indices = {device.index for device in devices if device.type == capture.device_type}
    work = None if traits.is_composite else op
    is_captured = [capture.admit(index, work) for index in indices]
    # PyTorch's allocators query events and allocate, which a capture's mode may forbid.
    with Harmless():
        if not any(is_captured):
            return _call_operator(mode, op, tensors, args, kwargs)
        capture.operands.add(tensors)
        is_transfer = op in _COPIES and any(d.type != capture.device_type for d in devices)
        with capture.prepare_operator(traits, is_transfer):
            result = _call_operator(mode, op, tensors, args, kwargs)
    for tensor in tensors_in(result):
        if tensor.device.type != capture.device_type:
            capture.add_host_result(tensor)
        elif traits.allocates_results:
            capture.operands.mark_private([tensor])
    return result


_COPIES = torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default


@functools.cache
def create_mode_type(dispatch: Callable[..., Any], is_hidden_from_dynamo: bool) -> Any:
    """Return a mode that leaves `torch.compile` enabled. Hiding it imports Dynamo, slowly."""

    class CaptureMode(TorchDispatchMode):
        supports_higher_order_operators = True
        __torch_dispatch__ = dispatch
        is_tracking = dispatch is _dispatch

        def __init__(self, capture: Any) -> None:
            self.capture = capture

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Or torch.compile would run its functions eagerly.

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return is_hidden_from_dynamo

    return CaptureMode


def _get_modes() -> list[Any]:
    return list(map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack())))


@contextlib.contextmanager
def push_mode(mode: Any) -> Iterator[None]:
    """Unlike `with mode`, this works in several threads, and in tasks that end out of order."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        later_modes = []
        if mode in _get_modes():  # Another thread may be ending the block.
            while (top := torch._C._pop_torch_dispatch_stack(None)) is not mode:
                later_modes.append(top)
        for later_mode in reversed(later_modes):
            torch._C._push_on_torch_dispatch_stack(later_mode)


def _get_tracked_data_ptr(tensor: Any) -> int:
    """Replace `Tensor.data_ptr`, by which Triton, compiled code and CuPy bypass the dispatcher."""
    _add_direct_operand(tensor)
    return torch._C.TensorBase.data_ptr(tensor)  # type: ignore[no-any-return]


def _patch_inductor() -> contextlib.AbstractContextManager[object]:
    """Track the arguments of compiled kernels, whose newer launchers read addresses in C++."""
    module = sys.modules.get("torch._inductor.runtime.triton_heuristics")
    if (launcher := getattr(module, "CachingAutotuner", None)) is None:
        return contextlib.nullcontext()
    original = launcher.run

    @functools.wraps(original)
    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in(args):
            _add_direct_operand(tensor)
        return original(kernel, *args, **kwargs)

    return patch_class(launcher, "run", run)


def is_tracking_mode(mode: Any) -> bool:
    return type(mode).__module__ == __name__ and bool(mode.is_tracking)


def _add_direct_operand(tensor: Any) -> None:
    for mode in _get_modes():
        if is_tracking_mode(mode):
            capture, device = mode.capture, tensor.device
            is_reachable = device.type == capture.device_type or (
                tensor.is_cpu and tensor.is_pinned()
            )
            if is_reachable and capture.admit(device.index, None):
                capture.operands.add([tensor])


@contextlib.contextmanager
def track_operators(capture: TrackedCapture) -> Iterator[None]:
    """Track the operators of this thread, and of the backward passes that it starts."""
    mode = create_mode_type(_dispatch, "torch._dynamo" in sys.modules)(capture)
    data_ptr_patch = patch_class(torch.Tensor, "data_ptr", _get_tracked_data_ptr)
    with push_mode(mode), data_ptr_patch, _patch_inductor():
        yield
