"""A call's arguments and PyTorch's settings, as a hashable key and a flat list of tensors."""

from __future__ import annotations

import collections
import functools
import itertools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..interop.pytorch.tracking import is_tracking_mode
from ._buckets import select_bucket
from ._fallback import NotReplayable
from ._operators import is_plain
from ._structure import CONSTANT_TYPES, cache_by_type, flatten, get_native_base, unflatten

# A host tensor with at most this many elements selects a graph by its values, as a number does.
MAX_SCALAR_ELEMENTS = 8
# cuDNN and cuBLAS choose kernels by the alignment of an address, up to this many bytes.
ALIGNMENT = 32

AUTOGRAD_REASON = (
    "requires a gradient, and autograd cannot go through a graph. Call it under "
    "torch.no_grad(), or graph the whole training step with its backward pass"
)

_serial_numbers = itertools.count()
_tokens: dict[int, tuple[weakref.ref[Any], int]] = {}


class _StrongToken:
    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _StrongToken) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def get_value_key(value: Any) -> Any:
    """Return a key that equals another only for the same constant, or for the same object."""
    if isinstance(value, float | complex):
        return type(value), repr(value)  # 0.0 equals -0.0, and NaN equals nothing.
    if isinstance(value, CONSTANT_TYPES):
        return type(value), value
    if isinstance(value, types.MethodType):
        return get_value_key(value.__self__), get_value_key(value.__func__)
    if type(value) is slice or type(value) is tuple:
        parts = (value.start, value.stop, value.step) if type(value) is slice else value
        return type(value), *map(get_value_key, parts)
    if (entry := _tokens.get(id(value))) is None:
        try:
            reference = weakref.ref(value, functools.partial(_tokens.pop, id(value)))
        except TypeError:
            return _StrongToken(value)
        entry = _tokens[id(value)] = reference, next(_serial_numbers)
    return entry[1]


@cache_by_type
def _is_container_type(cls: type) -> bool:
    """Return whether callers make an instance for each call, so that only contents count."""
    if issubclass(cls, (*CONSTANT_TYPES, torch.nn.Module, type)) or not get_native_base(cls):
        return False
    return (
        get_native_base(cls) is not object
        or issubclass(cls, collections.UserDict | collections.UserList)
        or hasattr(cls, "__dataclass_fields__")
        or hasattr(cls, "__attrs_attrs__")
        or cls in pytree.SUPPORTED_NODES
    )


def _is_container(value: Any) -> bool:
    return _is_container_type(type(value))


def _is_input(leaf: Any, device_type: str) -> bool:
    """Return whether the graph gets a copy. It uses any other object, and guards it, in place."""
    is_tensor = isinstance(leaf, torch.Tensor) and is_plain(leaf)
    return is_tensor and leaf.device.type == device_type and type(leaf) is torch.Tensor


_SETTING_NAMES = (
    "is_grad_enabled is_inference_mode_enabled get_default_dtype is_anomaly_enabled "
    "_get_deterministic_algorithms _get_cudnn_enabled _get_cudnn_benchmark "
    "_get_cudnn_deterministic _get_cublas_allow_fp16_reduced_precision_reduction "
    "_get_cublas_allow_bf16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation "
    "_get_flash_sdp_enabled _get_mem_efficient_sdp_enabled _get_math_sdp_enabled "
    "_get_cudnn_sdp_enabled _get_math_sdp_allow_fp16_bf16_reduction _get_blas_preferred_backend "
    "_get_linalg_preferred_backend _is_torch_function_enabled is_autocast_cache_enabled"
)
_SETTING_GETTERS = [
    *(getattr(torch._C, name) for name in _SETTING_NAMES.split()),
    *(
        functools.partial(torch._C._get_fp32_precision_getter, "cuda", operation)
        for operation in ("matmul", "conv", "rnn")
    ),
    *(
        functools.partial(getter, device_type)
        for getter in (torch.is_autocast_enabled, torch.get_autocast_dtype)
        for device_type in ("cuda", "cpu")
    ),
]


def read_settings() -> Any:
    """Return the global and thread-local settings by which PyTorch's operators choose kernels."""
    settings = [getter() for getter in _SETTING_GETTERS]
    settings += torch._C._get_sdp_priority_order()
    for index in range(torch._C._len_torch_function_stack()):
        mode = torch._C._get_function_stack_at(index)
        if not isinstance(mode, torch.utils._device.DeviceContext):
            raise NotReplayable(f"it is called under {type(mode).__name__}")
        settings.append(mode.device)
    return tuple(settings)


def _check_no_transform() -> None:
    for index in range(torch._C._len_torch_dispatch_stack()):
        if not is_tracking_mode(mode := torch._C._get_dispatch_stack_at(index)):
            raise NotReplayable(f"it is called under {type(mode).__name__}")
    if torch._C._are_functorch_transforms_active():
        raise NotReplayable("it is called under a torch.func transform")


class CallArguments:
    """One call's arguments. `batch_size` and `padded_size` are None unless it is padded."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        buckets: Sequence[int],
        device_type: str,
    ) -> None:
        _check_no_transform()
        self._leaves: Sequence[Any]
        self.nodes: Sequence[Any]
        if not kwargs and all(type(arg) is torch.Tensor for arg in args):
            self._spec, self._leaves, self.nodes = None, args, ()
        else:
            self._spec, self._leaves, self.nodes = flatten((args, kwargs), _is_container)
        self._is_input = [_is_input(leaf, device_type) for leaf in self._leaves]
        self.tensors = tensors = list(itertools.compress(self._leaves, self._is_input))
        self.addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        self.device = tensors[0].device if tensors else None
        is_aliased = len(set(self.addresses)) < len(tensors)
        self.batch_size, self.padded_size = select_bucket(tensors, () if is_aliased else buckets)
        leaf_keys = map(self._get_leaf_key, self._leaves, self._is_input)
        self.key = self._spec, *leaf_keys, is_aliased and self._get_alias_key(), read_settings()

    def _get_leaf_key(self, leaf: Any, is_input: bool) -> Any:
        if not (is_input or _is_host_constant(leaf)):
            return get_value_key(leaf)
        if leaf.requires_grad and torch.is_grad_enabled():
            raise NotReplayable(f"an argument {AUTOGRAD_REASON}")
        if leaf.__dict__:
            raise NotReplayable(f"a tensor argument has the attribute {next(iter(vars(leaf)))!r}")
        flags = leaf.dtype, leaf.is_conj(), leaf.is_neg(), leaf.is_inference(), leaf.requires_grad
        if not is_input:
            return leaf.shape, repr(leaf.tolist()), flags
        if leaf.device != self.device:
            raise NotReplayable(f"it has arguments on both {self.device} and {leaf.device}")
        if self.padded_size is not None and leaf.ndim:
            return self.padded_size, leaf.shape[1:], self.device, flags
        return leaf.shape, leaf.stride(), leaf.data_ptr() % ALIGNMENT, self.device, flags

    def iter_shared_leaves(self) -> Iterator[Any]:
        """Yield the objects that the function gets as they are."""
        pairs = zip(self._leaves, self._is_input, strict=True)
        return (leaf for leaf, is_input in pairs if not (is_input or _is_host_constant(leaf)))

    def list_host_constants(self) -> list[Any]:
        pairs = zip(self._leaves, self._is_input, strict=True)
        return [leaf for leaf, is_input in pairs if not is_input and _is_host_constant(leaf)]

    def _get_alias_key(self) -> Any:
        """For each tensor: the first with the same storage, the offset, and the first alias."""
        tensors, ids = self.tensors, list(map(id, self.tensors))
        pairs = zip(tensors, map(self.addresses.index, self.addresses), strict=True)
        return tuple((i, t.data_ptr() - tensors[i].data_ptr(), ids.index(id(t))) for t, i in pairs)

    def rebuild(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """Return copies of the arguments that have `tensors` instead, and their mutable nodes."""
        replacements = iter(tensors)
        pairs = zip(self._leaves, self._is_input, strict=True)
        leaves = [next(replacements) if is_input else leaf for leaf, is_input in pairs]
        if self._spec is None:
            return tuple(leaves), {}, []
        (args, kwargs), nodes = unflatten(self._spec, leaves)
        return args, kwargs, nodes


def _is_host_constant(leaf: Any) -> bool:
    is_host = type(leaf) is torch.Tensor and leaf.is_cpu and is_plain(leaf)
    return is_host and leaf.numel() <= MAX_SCALAR_ELEMENTS
