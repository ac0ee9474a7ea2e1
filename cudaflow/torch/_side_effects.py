"""Repeating a capture's Python writes after each replay."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from ._locations import Contents, Descriptor, Location, is_container
from ._structure import get_slots


def iter_node_locations(nodes: Sequence[Any]) -> Iterator[Location]:
    """Yield the locations in the containers among a call's arguments."""
    for node in nodes:
        if is_container(node):
            yield Contents(node, None, "an argument")
        for member in get_slots(type(node)):
            yield Descriptor(node, member, "an argument")


def is_gradient(location: Location) -> bool:
    is_tensor_attribute = type(location) is Descriptor and isinstance(location.owner, torch.Tensor)
    return is_tensor_attribute and location.key.__name__ in ("grad", "_grad")


@attrs.frozen
class Write:
    """With a `node_index`, the owner of `location` is that node of each call's arguments."""

    location: Location
    node_index: int | None = None

    def apply(self, value: Any, nodes: Sequence[Any]) -> None:
        location = self.location
        if self.node_index is not None:
            location = type(location)(nodes[self.node_index], location.key, location.name)
        location.write(value)


def create_write(location: Location, node_indices: dict[int, int]) -> Write:
    if (index := node_indices.get(id(location.owner))) is None:
        return Write(location)
    return Write(attrs.evolve(location, owner=None), index)


class StaticGradients:
    """Gradients that stay in the graph's memory, so that other graphs find them at one address.

    A replay overwrites them, which is allowed only if the program has not kept one.
    """

    def __init__(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        self._leaves = [leaf for leaf, _ in pairs]
        self._gradients = [gradient.detach() for _, gradient in pairs]
        self._storages = [gradient.untyped_storage() for gradient in self._gradients]
        self._storage_handles = [storage._cdata for storage in self._storages]
        self._unshared_counts = self._count_references()

    def _count_references(self) -> list[int]:
        gradients = self._gradients
        return [*map(sys.getrefcount, gradients), *map(torch.Tensor._use_count, gradients)]

    def detach_if_unshared(self) -> bool:
        """Return whether only their leaves refer to them. If so, `attach` must follow."""
        if not self._leaves:
            return True
        attached = [i for i, leaf in enumerate(self._leaves) if leaf.grad is self._gradients[i]]
        for index in attached:
            self._leaves[index].grad = None
        # A storage's two users are the gradient and the storage's Python object.
        storage_users = max(map(torch._C._storage_Use_Count, self._storage_handles))
        if storage_users <= 2 and self._count_references() == self._unshared_counts:
            return True
        for index in attached:
            self._leaves[index].grad = self._gradients[index]
        return False

    def attach(self) -> None:
        for leaf, gradient in zip(self._leaves, self._gradients, strict=True):
            leaf.grad = gradient
