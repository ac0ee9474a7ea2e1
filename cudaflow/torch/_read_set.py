"""The Python state that one call reads and writes.

An object is *old* if it existed before the call. The function, its arguments, all classes and all
modules are old, and so is whatever is read from an old object. Only old objects are tracked:
everything else follows from them. `_monitor` reports the accesses.
"""

from __future__ import annotations

import collections
import functools
import gc
import inspect
import itertools
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import attrs
import numpy as np
import torch

from ._fallback import NotReplayable, is_application_code
from ._locations import (
    EXACT_CONTAINER_TYPES,
    MISSING,
    Appended,
    ArrayBytes,
    ClassAttribute,
    Contents,
    Descriptor,
    DictItem,
    Length,
    ListItem,
    Location,
    Query,
    ThreadLocalAttribute,
)
from ._structure import CONSTANT_TYPES, is_python_class
from ._undo_log import UndoLog

# Comparing more than this at every call would cost more than most graphs save.
MAX_GUARDED_BYTES = 1 << 20

_ATOMIC_TYPES = frozenset((type(None), bool, int, float, complex, str, bytes, type(MISSING)))
LRU_CACHE_TYPE = type(functools.cache(int))
# C code reads the parts of these immutable wrappers, so the parts are as old as the wrapper.
_WRAPPER_TYPES = (
    *(tuple, frozenset, slice, functools.partial, property, staticmethod, classmethod),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType),
)
_NATIVE_DESCRIPTOR_TYPES = types.GetSetDescriptorType, types.MemberDescriptorType
# A tensor's other C attributes are views, or are covered by the guard on its layout.
_TENSOR_ATTRIBUTES = "grad", "_grad", "_backward_hooks", "_post_accumulate_grad_hooks"
_SEPARATELY_GUARDED_TYPES = *CONSTANT_TYPES, torch.Tensor, np.ndarray, type, types.CodeType
_UNCOPIED_ATTRIBUTES = "grad", "_grad", "_base", "_version", "storage_offset"
_AUTOGRAD_FLAGS = "requires_grad", "is_leaf", "grad_fn"
CELL_CONTENTS = types.CellType.cell_contents


@attrs.define(eq=False)
class Access:
    """`value` is the one from before the call. It counts only if it `is_read`."""

    location: Location
    value: Any
    is_read: bool = False
    is_written: bool = False


class ReadSet:
    """With `is_checked` false, what cannot be replayed is noted and does not end the capture."""

    def __init__(self, is_checked: bool) -> None:
        self.is_checked = is_checked
        self.accesses: dict[Any, Access] = {}
        self.old_objects: dict[int, Any] = {id(MISSING): MISSING}
        # Old objects whose type or identity the function has looked at.
        self.inspected_objects: dict[int, Any] = {}
        self.compared_ids: set[int] = set()
        self.queries: dict[Any, Query] = {}
        self.failure: NotReplayable | None = None
        self.has_irreversible_effects = self.has_run_backward = False
        # The autograd nodes whose saved tensors a backward pass has freed.
        self.freed_nodes: set[Any] = set()
        self._names: dict[int, str] = {}
        self._lookups: dict[tuple[type, str], Any] = {}
        self._classes: set[type] = set()
        # For each container that the call changes: a shallow copy from before that.
        self._originals: dict[int, Any] = {}
        self._appended: dict[int, list[Any]] = collections.defaultdict(list)
        # The code of the functions that an `lru_cache` wraps.
        self.cached_codes: set[int] = set()
        # For the `id` of each static input: whether the caller's tensor requires a gradient.
        self.input_flags: dict[int, bool] = {}
        self.undo_log = UndoLog()

    def reject(self, reason: str) -> None:
        """End the capture before the function does what `reason` says."""
        if not self.is_checked:
            self.has_irreversible_effects = True
        else:
            self.abort(NotReplayable(reason))

    def abort(self, error: NotReplayable) -> NoReturn:
        self.failure = self.failure or error
        raise error

    # Old objects

    def is_old(self, value: Any) -> bool:
        return id(value) in self.old_objects or issubclass(type(value), type | types.ModuleType)

    def get_name(self, value: Any) -> str:
        if issubclass(type(value), type | types.ModuleType):
            return str(value.__name__)
        return self._names.get(id(value)) or type(value).__name__

    def mark_old(self, value: Any, name: str) -> None:
        pending = [value]
        while pending:
            value = pending.pop()
            if (cls := type(value)) in _ATOMIC_TYPES or id(value) in self.old_objects:
                continue
            self.old_objects[id(value)], self._names[id(value)] = value, name
            if cls is types.FunctionType:
                self._add_function(value, name)
            elif cls is LRU_CACHE_TYPE:
                self.cached_codes.add(id(getattr(value.__wrapped__, "__code__", None)))
                parts = gc.get_referents(value)
                pending += parts + gc.get_referents(*(p for p in parts if type(p) is dict))
            elif issubclass(cls, weakref.ref):
                pending.append(weakref.ref.__call__(value))
            elif issubclass(cls, _WRAPPER_TYPES):
                pending += gc.get_referents(value)
                pending += value.keywords.values() if cls is functools.partial else ()

    def _add_function(self, function: Any, name: str) -> None:
        for key, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self.mark_old(Descriptor(cell, CELL_CONTENTS, key).read(), key)
        for key, value in (function.__kwdefaults__ or {}).items():
            self.mark_old(value, key)
        self.mark_old(function.__defaults__, f"a default argument of {function.__qualname__}")
        if not (function.__module__ or "").startswith("torch."):
            for key in function.__kwdefaults__ or ():
                self.read(DictItem, function.__kwdefaults__, key, key)
            for attribute in "__code__", "__defaults__":  # As an automatic reload replaces them.
                self.read(Descriptor, function, getattr(types.FunctionType, attribute), name)

    # Locations

    def _get_access(self, kind: type[Location], owner: Any, key: Any, name: str) -> Access:
        index = kind, id(owner), key
        if (access := self.accesses.get(index)) is None:
            location = kind(owner, key, name)
            original = self._originals.get(id(owner), owner)
            value = (location if original is owner else kind(original, key, name)).read()
            access = self.accesses[index] = Access(location, value)
        return access

    def read(self, kind: type[Location], owner: Any, key: Any, name: str) -> None:
        access = self._get_access(kind, owner, key, name)
        if not (access.is_read or access.is_written):
            access.is_read = True
            if kind is not Contents:
                self.mark_old(access.value, name)
            elif issubclass(type(owner), dict):
                for item_key, item in zip(access.value[::2], access.value[1::2], strict=True):
                    self.mark_old(item_key, f"a key of {name}")
                    self.mark_old(item, self._format_item(owner, item_key))
            else:
                for index, item in enumerate(access.value):
                    self.mark_old(item, f"{name}[{index}]")

    def write(self, kind: type[Location], owner: Any, key: Any, name: str) -> None:
        self._get_access(kind, owner, key, name).is_written = True
        if kind in (DictItem, Contents):
            self._save_original(owner)

    def _save_original(self, container: Any) -> None:
        if id(container) not in self._originals:
            items = Contents(container, None, "").read()
            is_mapping = issubclass(type(container), dict)
            original = (
                dict(zip(items[::2], items[1::2], strict=True)) if is_mapping else list(items)
            )
            self._originals[id(container)] = original

    def add_query(self, function: Any, args: tuple[Any, ...], name: str) -> None:
        """Guard the result that `function(*args)` has between calls."""
        self.queries.setdefault((function, args), Query(function, args, name))

    # Attributes

    def look_up(self, cls: type, name: str) -> Any:
        """Guard and return the class attribute that an instance of `cls` would find."""
        if (value := self._lookups.get((cls, name), self)) is self:
            self.add_class(cls)
            for base in cls.__mro__:
                if is_python_class(base):
                    self.read(ClassAttribute, base, name, f"{base.__name__}.{name}")
                if (value := vars(base).get(name, MISSING)) is not MISSING:
                    break
            self._lookups[cls, name] = value
        return value

    def add_class(self, cls: type) -> None:
        """Guard the special methods of `cls`, which the interpreter calls implicitly."""
        for base in cls.__mro__ if cls not in self._classes else ():
            if base not in self._classes:
                self._classes.add(base)
                is_guarded = is_python_class(base) and base is not torch.Tensor
                for name, value in list(vars(base).items()) if is_guarded else ():
                    if type(value) is types.FunctionType and name.startswith("__"):
                        self.read(ClassAttribute, base, name, f"{base.__name__}.{name}")

    def access_attribute(self, owner: Any, name: str, *, is_write: bool = False) -> Any:
        """Note a use of `owner.name`, and return the attribute of its class, if there is one."""
        cls = type(owner)
        if issubclass(cls, weakref.ProxyTypes):
            self.reject("uses a weak proxy")
        if (requires_grad := self.input_flags.get(id(owner))) is not None and (
            is_write or name in _UNCOPIED_ATTRIBUTES or (requires_grad and name in _AUTOGRAD_FLAGS)
        ):
            self.abort(NotReplayable(f"uses `{name}` of a tensor argument, which the graph copies"))
        member, use = self.look_up(cls, name), self.write if is_write else self.read
        if not self.is_old(owner):
            return member
        self.inspected_objects[id(owner)] = owner
        label, member_type = f"{self.get_name(owner)}.{name}", type(member)
        if issubclass(cls, type) and not hasattr(member_type, "__set__"):
            if is_write:
                self.write(ClassAttribute, owner, name, label)
                self._lookups.clear()
            else:
                self.look_up(owner, name)
        elif name == "__dict__" and not is_write:
            self.mark_old(vars(owner), f"{self.get_name(owner)}.__dict__")
        elif member_type in _NATIVE_DESCRIPTOR_TYPES:
            self._access_native_attribute(owner, member, label, is_write)
        elif hasattr(member_type, "__set__"):
            pass  # A property's own code is monitored.
        elif issubclass(cls, threading.local):
            use(ThreadLocalAttribute, owner, name, label)
        elif cls.__dictoffset__:
            attributes = object.__getattribute__(owner, "__dict__")
            self.mark_old(attributes, f"{self.get_name(owner)}.__dict__")
            use(DictItem, attributes, name, label)
        if issubclass(cls, np.ndarray):
            self.read_array(owner)
        return member

    def _access_native_attribute(self, owner: Any, member: Any, name: str, is_write: bool) -> None:
        attribute, cls = member.__name__, type(owner)
        is_slot = "__slots__" in vars(member.__objclass__) or cls is types.CellType
        if is_slot or (issubclass(cls, torch.Tensor) and attribute in _TENSOR_ATTRIBUTES):
            (self.write if is_write else self.read)(Descriptor, owner, member, name)
        elif is_write and issubclass(cls, torch.Tensor) and attribute == "requires_grad":
            self.write(Descriptor, owner, member, name)
        elif is_write:
            self.abort(NotReplayable(f"assigns to `{name}`"))
        elif attribute == "_version":
            self.add_query(member.__get__, (owner,), name)
        elif issubclass(cls, (*_WRAPPER_TYPES, types.FunctionType, collections.defaultdict)):
            self.mark_old(Descriptor(owner, member, name).read(), name)
        elif attribute != "__class__" and not issubclass(cls, _SEPARATELY_GUARDED_TYPES):
            self.queries[id(owner), member] = Query(Descriptor(owner, member, name).read, (), name)

    # Containers

    def _format_item(self, container: Any, key: Any) -> str:
        name = self.get_name(container)
        if type(key) is str and name.endswith(
            (".__dict__", "._modules", "._parameters", "._buffers")
        ):
            return f"{name.rpartition('.')[0]}.{key}"
        return f"{name}[{key!r}]" if type(key) in _ATOMIC_TYPES else f"{name}[...]"

    def access_item(self, container: Any, key: Any, *, is_write: bool = False) -> None:
        """Note a use of `container[key]`, for an old dict, list, deque or set."""
        cls = type(container)
        self.note_comparison(key)
        if issubclass(cls, dict) and type(key).__hash__ is not None:
            use = self.write if is_write else self.read
            use(DictItem, container, key, self._format_item(container, key))
        elif issubclass(cls, list) and type(key) is int and not is_write:
            if id(container) in self._originals:
                self.access_contents(container)
            else:
                self.read(ListItem, container, key, self._format_item(container, key))
        else:
            self.access_contents(container, is_write=is_write)

    def access_contents(self, container: Any, *, is_write: bool = False) -> None:
        self.read(Contents, container, None, self.get_name(container))
        if is_write:
            self.write(Contents, container, None, self.get_name(container))

    def is_changed(self, container: Any) -> bool:
        return id(container) in self._originals

    def read_length(self, container: Any) -> None:
        name = f"len({self.get_name(container)})"
        if id(container) in self._originals:  # It may depend on which keys were there.
            self.access_contents(container)
        else:
            self.read(Length, container, None, name)

    def append_items(self, container: Any, items: list[Any]) -> None:
        self._save_original(container)
        self._appended[id(container)] += items

    def read_array(self, array: Any) -> None:
        name = self.get_name(array)
        if array.nbytes > MAX_GUARDED_BYTES or getattr(array.dtype, "hasobject", False):
            self.reject(
                f"reads the host array `{name}`, which is too large to guard or has objects"
            )
        else:
            self.read(ArrayBytes, array, None, f"the contents of {name}")

    def read_cache_entries(self, function: Any) -> None:
        """Guard the entries of an `lru_cache` of the application's, which it may clear."""
        code = getattr(inspect.unwrap(function), "__code__", None)
        if self.is_old(function) and code and is_application_code(code.co_filename):
            for entries in gc.get_referents(function):
                if type(entries) is dict and entries is not vars(function):
                    for key in list(entries):
                        self.read(DictItem, entries, key, f"the cache of {code.co_qualname}")

    def note_comparison(self, value: Any) -> None:
        self.compared_ids.add(id(value))

    # The end of the call

    def iter_writes(self) -> Iterator[tuple[Location, Any]]:
        """Yield the locations that a replay must write, with the values that they have now."""
        for access in self.accesses.values():
            location = access.location
            if type(location) is ArrayBytes and location.read() != access.value:
                raise NotReplayable(f"changes {location.name} on the host")
            if access.is_written and not self._is_replaced(location):
                value = location.read()
                if not (access.is_read and value is access.value):
                    yield location, value
        for container_id, items in self._appended.items():
            container = self.old_objects[container_id]
            if not self._is_replaced(
                location := Appended(container, None, self.get_name(container))
            ):
                is_set = issubclass(type(container), set)
                tail = Contents(container, None, "").read()[-len(items) :]
                yield location, tuple(items) if is_set or not items else tail

    def _is_replaced(self, location: Location) -> bool:
        """Return whether the write of its whole container covers `location`."""
        whole = self.accesses.get((Contents, id(location.owner), None))
        return whole is not None and whole.is_written and whole.location is not location

    def list_renewed_locations(self) -> list[Location]:
        """After `roll_back`: those in which the call replaces an empty container with another."""
        reads = [access for access in self.accesses.values() if access.is_read]
        values = (a.value if type(a.location) is Contents else (a.value,) for a in reads)
        counts = collections.Counter(map(id, itertools.chain.from_iterable(values)))
        return [
            access.location
            for access in reads
            if access.is_written and type(value := access.value) in EXACT_CONTAINER_TYPES
            if not value and counts[id(value)] == 1 and id(value) not in self.compared_ids
        ]

    def check_unchanged(self) -> None:
        """After `roll_back`: raise if unmonitored code has changed what was read."""
        for access in self.accesses.values():
            if access.is_read and not access.location.has_value(access.value):
                raise RuntimeError(f"`{access.location.name}` changed during the capture")

    def roll_back(self) -> None:
        """Undo the call's writes."""
        for access in reversed(self.accesses.values()):
            location = access.location
            may_differ = access.is_written or type(location) is ArrayBytes
            if may_differ and not location.has_value(access.value):
                location.write(access.value)
        for container_id in self._appended:
            Contents(self.old_objects[container_id], None, "").write(self._originals[container_id])
