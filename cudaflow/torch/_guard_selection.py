"""Choosing for each value in a read set the weakest guard that keeps a replay correct."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import attrs
import torch

from ._guards import EmptyContainer, Guards, ListByValue, has_storage
from ._locations import Contents, DictItem, Length, Location, Query
from ._read_set import Access, ReadSet
from ._scalars import ScalarInputs, has_symbols, specialize_symbols
from ._structure import CONSTANT_TYPES


@attrs.frozen
class GuardSelection:
    """`used_ids` are the objects that the graph or its results may refer to."""

    state: ReadSet
    scalars: ScalarInputs
    renewed_locations: Sequence[Location]
    used_ids: Container[int]

    def _iter_reads(self) -> Iterator[Access]:
        """Yield the reads that neither the scalars' conditions nor an `EmptyContainer` cover."""
        symbolic = {(DictItem, id(each.owner), each.key) for each in self.scalars.locations}
        renewed_ids = {id(location.read()) for location in self.renewed_locations}
        for key, access in self.state.accesses.items():
            is_renewed = id(access.location.owner) in renewed_ids or id(access.value) in renewed_ids
            is_guarded = access.is_read and (self.state.is_checked or _holds_tensors(access))
            if is_guarded and not (is_renewed or key in symbolic):
                yield access

    def create_guards(self, storages: Iterable[Any], on_expiry: Callable[[Any], None]) -> Guards:
        state = self.state
        exact: list[Location] = [EmptyContainer(e, None, e.name) for e in self.renewed_locations]
        layouts: dict[Location, int] = {}
        for access in self._iter_reads():
            location, value = access.location, access.value
            if has_symbols(value):
                specialize_symbols(value)
            if id(value) in self.used_ids or id(value) in state.compared_ids:
                exact.append(location)
            elif _is_constant_list(value) and not state.is_changed(value):
                exact.append(ListByValue(location, None, location.name))
            elif _is_plain_tensor(value) and id(value) not in state.inspected_objects:
                layouts[location] = id(value)  # Such as a gradient that the function only drops.
            else:
                exact.append(location)
        unused_ids = set(layouts.values())
        objects = [
            value
            for key, value in state.old_objects.items()
            if key in state.inspected_objects or (has_storage(value) and key not in unused_ids)
        ]
        exact += state.queries.values() if state.is_checked else ()
        if conditions := list(self.scalars.conditions.values()):
            exact.append(Query(_check_conditions, (conditions,), "optimizer.param_groups"))
        covered = {value.untyped_storage().data_ptr() for value in filter(has_storage, objects)}
        for storage in storages:
            if storage.data_ptr() not in covered:
                exact.append(Query(_get_storage_address, (weakref.ref(storage),), "a storage"))
        return Guards(exact, layouts, objects, state.get_name, on_expiry)


def _is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and has_storage(value)


def _check_conditions(conditions: list[tuple[Callable[[], Any], Any]]) -> bool:
    return all(evaluate() == expected for evaluate, expected in conditions)


def _get_storage_address(reference: weakref.ref[Any]) -> int | None:
    return None if (storage := reference()) is None else int(storage.data_ptr())


def _is_constant_list(value: Any) -> bool:
    return type(value) is list and all(isinstance(item, CONSTANT_TYPES) for item in value)


def _holds_tensors(access: Access) -> bool:
    """Return whether `check_python_state=False` guards it, as a path to tensors."""
    location, value = access.location, access.value
    if type(location) in (Length, Contents):
        return location.name.rstrip(")").endswith(("_hooks", "._modules", "._parameters"))
    is_number = isinstance(value, CONSTANT_TYPES) and value is not None
    return not location.is_computed and (location.key == "training" or not is_number)
