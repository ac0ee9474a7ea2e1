"""What a PyTorch operator reads and writes, as its schema tells."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ..interop.pytorch.tracking import is_wrapper_type, tensors_in
from ..operations.footprint import Span

# These change arguments that their schemas do not declare as changed.
_UNDECLARED_WRITES = "running_mean", "running_var", "noise"
_ALLOCATING = (
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
)
_MOVING_STORAGE = "resize_", "resize_as_", "set_", "_resize_output_"
_RECURRENT_OPERATORS = "_cudnn_rnn", "lstm", "gru", "rnn_tanh", "rnn_relu"
# A view in more pieces than this counts as all the bytes from its first to its last.
_MAX_RUNS = 256


class Traits(NamedTuple):
    role: Literal["work", "metadata", "opaque"]
    names: tuple[str, ...]
    writes: frozenset[str]
    # Whether it may reach the parts of a storage that lie outside its arguments.
    exceeds_operands: bool
    changes_layout: bool


@functools.cache
def get_traits(operator: Any) -> Traits:
    schema, name = operator._schema, operator.overloadpacket.__name__
    # One made of others, such as reshape, may copy.
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    is_view = operator.is_view and not has_kernel(operator.name(), "CompositeImplicitAutograd")
    role: Literal["work", "metadata", "opaque"] = "work"
    if operator.namespace in ("prim", "profiler") or name in _ALLOCATING:
        role = "metadata"
    elif operator.namespace != "aten" or name in (*_MOVING_STORAGE, "record_stream"):
        role = "opaque"  # A collective, or an extension that may have state of its own.
    elif is_view or name == "_unsafe_view" or torch.Tag.inplace_view in operator.tags:
        role = "metadata"
    written = (a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    names = tuple(argument.name for argument in schema.arguments)
    changes_layout = name in _MOVING_STORAGE or torch.Tag.inplace_view in operator.tags
    return Traits(role, names, frozenset(written), "as_strided" in name, changes_layout)


def list_operands(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[tuple[Any, bool]]:
    """Each tensor among the arguments, and whether the operator writes it."""
    known = get_traits(operator)
    given = dict(zip(known.names, args, strict=False)) | kwargs
    updates = _UNDECLARED_WRITES if given.get("training", given.get("train", True)) else ()
    return [
        (tensor, name in known.writes or name in updates)
        for name, value in given.items()
        for tensor in tensors_in(value)
    ]


def is_plain(tensor: Any) -> bool:
    """Whether its bytes are where its pointer and strides say."""
    return tensor.layout is torch.strided and not (
        is_wrapper_type(type(tensor)) or tensor.is_nested or tensor._is_zerotensor()
    )


def count_spanned_elements(tensor: Any) -> int:
    """The elements from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def get_extent(tensor: Any) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    return tensor.data_ptr(), tensor.data_ptr() + count_spanned_elements(
        tensor
    ) * tensor.element_size()


def _list_runs(tensor: Any) -> tuple[list[int], int]:
    """The offsets and the length, in elements, of runs that cover it: a column slice's rows."""
    offsets, length = [0], 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride <= length:
            length += (size - 1) * stride
        elif len(offsets) * size <= _MAX_RUNS:
            offsets = [offset + i * stride for i in range(size) for offset in offsets]
        else:
            return [0], count_spanned_elements(tensor)
    return offsets, length


def get_spans(used: Iterable[tuple[Any, bool]], *, whole: bool = False) -> Iterator[Span]:
    """The bytes of tensors, or of their `whole` storages, each with whether it is written."""
    for tensor, writes in used:
        if not tensor.numel():
            continue
        if whole:
            storage = tensor.untyped_storage()
            yield Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), writes, None)
            continue
        (offsets, length), size = _list_runs(tensor), tensor.element_size()
        for offset in offsets:
            start = tensor.data_ptr() + offset * size
            yield Span(start, start + length * size, writes, None)


def get_uncapturable_reason(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> str | None:
    """Return why a device operator cannot be replayed, if its schema and arguments tell."""
    name = operator.overloadpacket.__name__
    given = dict(zip(get_traits(operator).names, args, strict=False)) | kwargs
    if name in _RECURRENT_OPERATORS and given.get("dropout") and given.get("train"):
        return "uses cuDNN's dropout state, which PyTorch reseeds and frees on the host"
    if name == "_cudnn_rnn_flatten_weight":
        return "moves the weights of a recurrent layer"
    if torch.Tag.data_dependent_output in operator.tags:
        return "reads a value back to the host"
    if name == "index":
        is_dynamic = any(t.dtype in (torch.bool, torch.uint8) for t in tensors_in(args[1]))
    else:
        is_told = kwargs.get("output_size") is not None or (
            name == "one_hot" and tuple(args[1:]) > (-1,)
        )
        is_dynamic = torch.Tag.dynamic_output_shape in operator.tags and not is_told
    return "has a shape that depends on the data" if is_dynamic else None
