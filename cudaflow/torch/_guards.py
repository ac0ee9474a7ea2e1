"""Checking that the Python state that a capture read is unchanged.

The usual check reads all locations in a few C loops and compares the addresses of their values.
Only after a mismatch are values compared one by one, which finds an equal number in a new object,
or the name of what has changed.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import call
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards  # type: ignore[attr-defined, unused-ignore]
from torch.nn.parameter import is_lazy

from ._locations import (
    EXACT_CONTAINER_TYPES,
    MISSING,
    ClassAttribute,
    Contents,
    Descriptor,
    DictItem,
    Length,
    Location,
    Query,
)
from ._operators import is_plain
from ._signature import get_value_key
from ._structure import CONSTANT_TYPES, is_python_class

_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)
_get_address = torch._C.TensorBase.data_ptr


def has_storage(value: Any) -> bool:
    return issubclass(type(value), torch.Tensor) and is_plain(value) and not is_lazy(value)


def _get_pointers(values: tuple[Any, ...]) -> bytes:
    """Return the `id` of each item, without creating an integer for each."""
    return ctypes.string_at(id(values) + tuple.__basicsize__, len(values) * _POINTER_SIZE)


def _get_layout(value: Any) -> Any:
    return has_storage(value) and (
        *(type(value), value.shape, value.stride()),
        *(value.dtype, value.device, value.requires_grad),
    )


def _get_key(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_get_key, value))
    return get_value_key(value) if issubclass(type(value), CONSTANT_TYPES) else id(value)


def _get_comparable(location: Location) -> Any:
    value = location.read()
    return value if location.is_computed and type(location) is not Contents else _get_key(value)


class ListByValue(Location):
    """The owner is a location, whose list may be replaced by another with the same items."""

    is_computed = True

    def read(self) -> Any:
        return type(items := self.owner.read()) is list and _get_key(tuple(items))


class EmptyContainer(Location):
    """The owner is a location, whose empty container may be replaced by another of its kind."""

    is_computed = True

    def read(self) -> Any:
        value = self.owner.read()
        is_empty = type(value) in EXACT_CONTAINER_TYPES and not value
        options = (getattr(value, name, None) for name in ("default_factory", "maxlen"))
        return is_empty and (type(value), *options)


def _create_tensor_check(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Return Dynamo's C++ check of layouts, which also fails under another dispatch mode."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


class Guards:
    """Guards the current values of `locations`, and only the layouts in `layout_locations`.

    It also guards the types of `objects`, and the layouts and addresses of those that are tensors,
    which `names` describes. `on_expiry` is called when something that it refers to is freed.
    """

    def __init__(
        self,
        locations: Iterable[Location],
        layout_locations: Iterable[Location],
        objects: Iterable[Any],
        get_name: Callable[[Any], str],
        on_expiry: Callable[[Any], None],
    ) -> None:
        self._on_expiry = on_expiry
        self._references: dict[int, Callable[[], Any]] = {}
        self._expected = [(location, _get_comparable(location)) for location in locations]
        self._layouts = [(each, _get_layout(each.read())) for each in layout_locations]
        objects = [value for value in objects if is_python_class(type(value))]
        self._objects, self._types = list(map(self.watch, objects)), list(map(type, objects))
        self._object_names = list(map(get_name, objects))
        tensors = list(filter(has_storage, objects))
        self._tensors, self._tensor_names = [*map(self.watch, tensors)], [*map(get_name, tensors)]
        self._addresses = list(map(_get_address, tensors))
        self._tensor_layouts = list(map(_get_layout, tensors))
        self._layout_readers = [_get_reader(location) for location, _ in self._layouts]
        self._check_tensors = _create_tensor_check([*tensors, *map(call, self._layout_readers)])
        self._group_locations()
        self._update_pointers()
        # The location that failed last is likely to fail again, as when adapters alternate.
        self._suspect: tuple[Location, Any] | None = None

    def watch(self, value: Any) -> Callable[[], Any]:
        """Return a getter of `value`, and keep its `id` from being reused unnoticed."""
        if (reference := self._references.get(id(value))) is None:
            # `torch.utils.swap_tensors`, which converts some parameters, refuses weak references.
            if type(value).__weakrefoffset__ and not issubclass(type(value), torch.nn.Parameter):
                reference = weakref.ref(value, self._on_expiry)
            else:
                reference = itertools.repeat(value).__next__
            self._references[id(value)] = reference
        return reference

    def _group_locations(self) -> None:
        self._dicts: list[Any] = []
        self._keys: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._iterables: list[Any] = []
        self._sized: list[Any] = []
        self._computed: list[tuple[Location, Any]] = []
        self._list_locations: list[Location] = []
        for location, expected in self._expected:
            if type(location) is ListByValue:
                self._list_locations.append(location := location.owner)
            kind, owner = type(location), location.owner
            if kind is DictItem or kind is ClassAttribute:
                self._dicts.append(owner if kind is DictItem else gc.get_referents(vars(owner))[0])
                self._keys.append(location.key)
            elif kind in (Length, Contents) and type(owner) in EXACT_CONTAINER_TYPES:
                self._sized.append(owner)
                if kind is Contents and owner:
                    self._iterables += (
                        (owner, owner.values()) if isinstance(owner, dict) else [owner]
                    )
            elif location.is_computed:
                self._computed.append((location, expected))
                if kind is Contents:
                    collections.deque(map(self.watch, location.read()), 0)
            else:
                self._readers.append(_get_reader(location))
        self._fixed_counts = len(self._sized), len(self._iterables)

    def _read_values(self) -> tuple[Any, ...]:
        return (
            *map(dict.get, self._dicts, self._keys, itertools.repeat(MISSING)),
            *map(call, self._readers),
            *itertools.chain.from_iterable(self._iterables),
        )

    def _update_pointers(self) -> None:
        lists = [location.read() for location in self._list_locations]
        self._sized[self._fixed_counts[0] :] = self._iterables[self._fixed_counts[1] :] = lists
        self._lengths, values = list(map(len, self._sized)), self._read_values()
        self._pointers, self._constants = _get_pointers(values), []
        list_ids = set(map(id, lists))
        for value in values:
            is_constant = type(value) is tuple or issubclass(type(value), CONSTANT_TYPES)
            if is_constant or id(value) in list_ids:
                self._constants.append(value)
            else:
                self.watch(value)

    def get_tensors(self) -> list[Any]:
        return list(map(call, self._tensors))

    def check(self) -> bool:
        if (suspect := self._suspect) and _get_comparable(suspect[0]) != suspect[1]:
            return False
        self._suspect = None
        try:
            tensors = self.get_tensors()
            if (
                list(map(len, self._sized)) == self._lengths
                and _get_pointers(self._read_values()) == self._pointers
                and list(map(type, map(call, self._objects))) == self._types
                and self._check_tensors(*tensors, *map(call, self._layout_readers))
                and list(map(_get_address, tensors)) == self._addresses
                and all(_get_comparable(each) == value for each, value in self._computed)
            ):
                return True
        except (AttributeError, ValueError, RuntimeError):  # A slot or a cell has become empty.
            pass
        if next(self.iter_failures(), None) is not None:
            return False
        self._update_pointers()
        return True

    def iter_failures(self) -> Any:
        """Yield each location that has changed."""
        for location, expected in self._expected:
            if _get_comparable(location) != expected:
                self._suspect = location, expected
                yield location
        yield from (each for each, layout in self._layouts if _get_layout(each.read()) != layout)
        for getter, cls, name in zip(self._objects, self._types, self._object_names, strict=True):
            if type(getter()) is not cls:
                yield Query(getter, (), f"type({name})")
        expected_tensors = self._tensor_names, self._tensor_layouts, self._addresses
        for getter, name, layout, address in zip(self._tensors, *expected_tensors, strict=True):
            if _get_layout(tensor := getter()) != layout or _get_address(tensor) != address:
                yield Query(getter, (), name)


def _get_reader(location: Location) -> Callable[[], Any]:
    if type(location) is Descriptor and location.read() is not MISSING:
        return functools.partial(location.key.__get__, location.owner)
    return location.read
