"""The kinds of place in which Python keeps state, each with a way to read and to write it."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import attrs
import numpy as np
import torch

from ._structure import fill_container, iter_items

# The value of a location that has none, such as a missing key.
MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()

CONTAINER_TYPES = collections.OrderedDict, dict, list, set, collections.deque
EXACT_CONTAINER_TYPES = *CONTAINER_TYPES, collections.defaultdict


def is_container(value: Any) -> bool:
    return issubclass(type(value), CONTAINER_TYPES)


def get_container_base(container: Any) -> Any:
    cls = type(container)
    return next(base for base in CONTAINER_TYPES if issubclass(cls, base))


@attrs.frozen(eq=False)
class Location:
    """`name` is how the user's code would spell it."""

    # Whether `read` makes a new object each time, which is then compared by value.
    is_computed: ClassVar[bool] = False

    owner: Any
    key: Any
    name: str

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def has_value(self, value: Any) -> bool:
        return bool(self.read() == value) if self.is_computed else self.read() is value


class DictItem(Location):
    """A key of a dictionary, which may be an object's `__dict__` or a module's globals."""

    def read(self) -> Any:
        return dict.get(self.owner, self.key, MISSING)

    def write(self, value: Any) -> None:
        base = get_container_base(self.owner)
        if value is not MISSING:
            base.__setitem__(self.owner, self.key, value)
        elif dict.__contains__(self.owner, self.key):
            base.__delitem__(self.owner, self.key)


class ClassAttribute(Location):
    """An entry of one class's own namespace."""

    def read(self) -> Any:
        return vars(self.owner).get(self.key, MISSING)

    def write(self, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(self.owner, self.key, value)
        elif self.key in vars(self.owner):
            type.__delattr__(self.owner, self.key)


class Descriptor(Location):
    """A slot, or an attribute that C code stores. The key is its descriptor."""

    def read(self) -> Any:
        try:
            return self.key.__get__(self.owner)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            return MISSING

    def write(self, value: Any) -> None:
        if value is not MISSING:
            self.key.__set__(self.owner, value)
        else:
            with contextlib.suppress(AttributeError):
                self.key.__delete__(self.owner)


class ThreadLocalAttribute(Location):
    def _get_item(self) -> DictItem:
        return DictItem(self.owner.__dict__, self.key, self.name)

    def read(self) -> Any:
        return self._get_item().read()

    def write(self, value: Any) -> None:
        self._get_item().write(value)


class ContextValue(Location):
    def read(self) -> Any:
        return self.owner.get(MISSING)

    def write(self, value: Any) -> None:
        if value is not MISSING:
            self.owner.set(value)


class ListItem(Location):
    def read(self) -> Any:
        items = self.owner
        is_valid = -list.__len__(items) <= self.key < list.__len__(items)
        return list.__getitem__(items, self.key) if is_valid else MISSING


class Length(Location):
    is_computed = True

    def read(self) -> Any:
        return get_container_base(self.owner).__len__(self.owner)


class Contents(Location):
    """All items of a container, in order. A dictionary's keys and values alternate."""

    is_computed = True

    def read(self) -> tuple[Any, ...]:
        return tuple(iter_items(self.owner, get_container_base(self.owner)))

    def has_value(self, value: Any) -> bool:
        return list(map(id, self.read())) == list(map(id, value))

    def write(self, value: Any) -> None:
        base = get_container_base(self.owner)
        base.clear(self.owner)
        is_mapping = issubclass(base, dict)
        items = dict(zip(value[::2], value[1::2], strict=True)) if is_mapping else value
        fill_container(self.owner, base, items)


class Appended(Location):
    """The end of a list or deque, or a set. Writing adds items, whatever it holds."""

    def write(self, value: Any) -> None:
        fill_container(self.owner, get_container_base(self.owner), value)


class ArrayBytes(Location):
    """The layout and contents of a NumPy array or a host tensor."""

    is_computed = True

    def read(self) -> Any:
        array = self.owner
        if isinstance(array, torch.Tensor):
            flat = array.detach().resolve_conj().resolve_neg()
            flat = flat.clone(memory_format=torch.contiguous_format).view(-1)
            return (
                array.shape,
                array.dtype,
                flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes(),
            )
        return array.shape, array.dtype, array.tobytes()

    def write(self, value: Any) -> None:
        array = self.owner.detach().numpy() if isinstance(self.owner, torch.Tensor) else self.owner
        array[...] = np.frombuffer(value[2], array.dtype).reshape(value[0])


class Query(Location):
    """The result of calling the owner with the key as arguments."""

    is_computed = True
    owner: Callable[..., Any]

    def read(self) -> Any:
        return self.owner(*self.key)
