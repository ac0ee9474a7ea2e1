"""The fixed tensors that stand for a call's arguments and results in its graph."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._fallback import NotReplayable, Unpaddable
from ._operators import count_spanned_elements, get_extent, is_plain
from ._scalars import SymbolicFloat
from ._signature import ALIGNMENT, CallArguments
from ._structure import CONSTANT_TYPES, flatten, get_native_base, unflatten


def _overlaps_itself(tensor: Any) -> bool:
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False


def _create_view(storage: Any, byte_offset: int, like: Any) -> Any:
    view = like.new_empty(0)
    view.set_(storage, byte_offset // like.element_size(), like.shape, like.stride())
    view = view.conj() if like.is_conj() else view
    return torch._neg_view(view) if like.is_neg() else view


def _get_byte_offset(tensor: Any) -> int:
    return int(tensor.storage_offset() * tensor.element_size())


class StaticInputs:
    """Tensors with the layouts and alignments of a call's, that share memory where those do."""

    def __init__(self, call: CallArguments) -> None:
        self._is_flat = [not call.padded_size and _overlaps_itself(t) for t in call.tensors]
        self._is_direct = call.padded_size is None and not any(self._is_flat)
        groups, copies = collections.defaultdict(list), dict[int, Any]()
        for tensor, address in zip(call.tensors, call.addresses, strict=True):
            groups[address or id(tensor)].append(tensor)
        for group in groups.values():
            # Compiled code is specialized on whether a tensor is an inference tensor.
            with torch.inference_mode(group[0].is_inference()), torch.no_grad():
                copies |= zip(map(id, group), self._allocate(group, call.padded_size), strict=True)
        self.tensors = [copies[id(tensor)] for tensor in call.tensors]
        self.addresses = [tensor.untyped_storage().data_ptr() for tensor in self.tensors]

    @staticmethod
    def _allocate(group: list[Any], padded_size: int | None) -> list[Any]:
        if padded_size is not None:
            return [t.new_zeros((padded_size, *t.shape[1:]) if t.ndim else ()) for t in group]
        start = min(tensor.data_ptr() for tensor in group) & -ALIGNMENT
        end = max(get_extent(tensor)[1] for tensor in group)
        storage = group[0].new_empty(end - start, dtype=torch.uint8).untyped_storage()
        return [_create_view(storage, tensor.data_ptr() - start, tensor) for tensor in group]

    def _get_pair(self, call: CallArguments, index: int) -> tuple[Any, Any]:
        static, argument = self.tensors[index], call.tensors[index]
        if self._is_flat[index]:
            layout = (count_spanned_elements(static),), (1,)
            return static.as_strided(*layout), argument.as_strided(*layout)
        return static[: call.batch_size] if call.padded_size and static.ndim else static, argument

    def load(self, call: CallArguments) -> None:
        for index, static in enumerate(self.tensors):
            if static.is_inference() and not torch.is_inference_mode_enabled():
                return torch.inference_mode()(self.load)(call)  # type: ignore[no-any-return, unused-ignore]
            if self._is_direct:
                static.copy_(call.tensors[index])
            else:
                torch.Tensor.copy_(*self._get_pair(call, index))
                if call.batch_size != call.padded_size and static.ndim:
                    static[call.batch_size :].zero_()
        return None

    def store(self, call: CallArguments, indices: Sequence[int]) -> None:
        """Give the caller's tensors the changes that the graph made in place."""
        for index in indices:
            static, argument = self._get_pair(call, index)
            argument.copy_(static)


# Makes a leaf for a call. The dictionary has that call's copies of shared storages.
type _LeafBuilder = Callable[[CallArguments, dict[int, Any]], Any]


class OutputTemplate:
    """A result, and the values of Python writes, from which each call gets its own copies.

    `nodes` are the containers that the capture had as arguments. `is_old` tells objects that
    outlive a call, and `is_new` tensors in the graph's memory.
    """

    def __init__(
        self,
        result: Any,
        values: Sequence[Any],
        call: CallArguments,
        inputs: StaticInputs,
        nodes: Sequence[Any],
        is_old: Callable[[Any], bool],
        is_new: Callable[[Any], bool],
        borrow: bool,
    ) -> None:
        node_indices = {id(node): index for index, node in enumerate(nodes)}

        def is_node(value: Any) -> bool:
            is_leaf = isinstance(value, (*CONSTANT_TYPES, torch.Tensor)) or is_old(value)
            return not (is_leaf or id(value) in node_indices) and bool(get_native_base(type(value)))

        self._spec, self.leaves, _ = flatten((result, *values), is_node)
        self._is_single = self._spec == (tuple, (None,), None, ())
        tensors = {id(x): x for x in self.leaves if isinstance(x, torch.Tensor) and not is_old(x)}
        self.tensors = list(tensors.values())
        for tensor in self.tensors:
            if (
                type(tensor) is not torch.Tensor
                or not is_plain(tensor)
                or vars(tensor)
                or tensor.retains_grad
            ):
                raise NotReplayable(
                    "returns or stores a tensor with attributes, or of a special type"
                )
        stored_ids = set(map(id, flatten(tuple(values), is_node)[1]))
        counts = collections.Counter(t.untyped_storage()._cdata for t in self.tensors)
        self._builders: list[tuple[int, _LeafBuilder]] = []
        self._repeats: list[tuple[int, int]] = []
        first_indices: dict[int, int] = {}
        for index, leaf in enumerate(self.leaves):
            if type(leaf) is SymbolicFloat:
                self.leaves[index] = leaf.specialize()
            elif id(leaf) in node_indices:
                self._builders.append((index, _get_node_builder(node_indices[id(leaf)])))
            elif id(leaf) not in tensors:
                if not (isinstance(leaf, CONSTANT_TYPES) or is_old(leaf)):
                    raise NotReplayable(f"returns or stores a new {type(leaf).__name__}")
            elif (first := first_indices.setdefault(id(leaf), index)) != index:
                self._repeats.append((index, first))
            else:
                is_copied = is_new(leaf) and (not borrow or id(leaf) in stored_ids)
                is_shared = counts[leaf.untyped_storage()._cdata] > 1
                builder = _get_input_builder(leaf, inputs, call)
                builder = builder or _get_tensor_builder(leaf.detach(), is_copied, is_shared)
                self._builders.append((index, _remove_padding(builder, leaf, call, inputs, is_new)))

    def release_tensors(self) -> None:
        """Drop the capture's own tensor objects, and the autograd graph that they refer to."""
        for index, _ in (*self._builders, *self._repeats):
            self.leaves[index] = None
        self.tensors = []

    def build(self, call: CallArguments) -> Sequence[Any]:
        """Return the result, followed by the values."""
        leaves, copies = self.leaves.copy(), dict[int, Any]()
        for index, builder in self._builders:
            leaves[index] = builder(call, copies)
        for index, first in self._repeats:
            leaves[index] = leaves[first]
        return leaves if self._is_single else unflatten(self._spec, leaves)[0]


def _get_node_builder(index: int) -> _LeafBuilder:
    return lambda call, copies: call.nodes[index]


def _get_input_builder(tensor: Any, inputs: StaticInputs, call: CallArguments) -> Any:
    """If `tensor` is an argument or a view of one, make it so in the caller's tensors."""
    for index, static in enumerate(inputs.tensors):
        if static is tensor:
            return lambda call, copies: call.tensors[index]
    address = tensor.untyped_storage().data_ptr()
    if not address or address not in inputs.addresses:
        return None
    index, view = inputs.addresses.index(address), tensor.detach()
    offset = _get_byte_offset(view) - _get_byte_offset(inputs.tensors[index])
    if call.padded_size is not None:
        return lambda call, copies: view.clone()

    def build(call: CallArguments, copies: object) -> Any:
        base = call.tensors[index]
        if base.dtype == view.dtype and not any(t.is_conj() or t.is_neg() for t in (base, view)):
            start = base.storage_offset() + offset // view.element_size()
            return base.as_strided(view.shape, view.stride(), start)
        return _create_view(base.untyped_storage(), _get_byte_offset(base) + offset, view)

    return build


def _get_tensor_builder(tensor: Any, is_copied: bool, is_shared: bool) -> _LeafBuilder:
    if not is_copied:
        return lambda call, copies: tensor.detach()
    if not is_shared:
        return lambda call, copies: tensor.clone()
    storage, offset = tensor.untyped_storage(), _get_byte_offset(tensor)
    whole = tensor.new_empty(0, dtype=torch.uint8).set_(storage)

    def build(call: CallArguments, copies: dict[int, Any]) -> Any:
        if id(storage) not in copies:
            copies[id(storage)] = whole.clone().untyped_storage()
        return _create_view(copies[id(storage)], offset, tensor)

    return build


def _remove_padding(
    builder: _LeafBuilder, tensor: Any, call: CallArguments, inputs: StaticInputs, is_new: Any
) -> _LeafBuilder:
    if call.padded_size is None or any(tensor is static for static in inputs.tensors):
        return builder
    is_own = is_new(tensor) or tensor.untyped_storage().data_ptr() in inputs.addresses
    if not (is_own and tensor.ndim and len(tensor) == call.padded_size):
        raise Unpaddable(f"has a result of shape {tuple(tensor.shape)}, without the batch first")
    return lambda call, copies: builder(call, copies)[: call.batch_size]
