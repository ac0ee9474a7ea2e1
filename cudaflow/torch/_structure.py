"""Splitting nested containers and objects into leaves, and building copies with other leaves.

Unlike `torch.utils._pytree`, this keeps every attribute, and which parts are the same object.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

CONSTANT_TYPES = (
    *(type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range),
    *(enum.Enum, np.number, np.bool_, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_FROZENDICT = getattr(builtins, "frozendict", dict)  # From Python 3.15.
_MUTABLE_BASES = collections.OrderedDict, collections.defaultdict, dict, list, set
_IMMUTABLE_BASES = tuple, frozenset, _FROZENDICT
_PLAIN_BASES = types.SimpleNamespace, object
_IMMUTABLE_TYPE_FLAG = 1 << 8

# None for a leaf; an index for a node that came earlier; or else a node's type, its items' specs,
# the spec of its `__dict__`, and its slots with their specs.
type Spec = Any


def cache_by_type[R](function: Callable[[Any], R]) -> Callable[[Any], R]:
    """The cache is weak, since `parametrize` creates a class for each module, that refers to it."""
    results = weakref.WeakKeyDictionary[type, R]()

    @functools.wraps(function)
    def get_result(cls: type) -> R:
        try:
            return results[cls]
        except KeyError:
            return results.setdefault(cls, function(cls))

    return get_result


def is_python_class(cls: type) -> bool:
    return not cls.__flags__ & _IMMUTABLE_TYPE_FLAG


@cache_by_type
def get_native_base(cls: type) -> Any:
    """Return the built-in type that gives instances their layout, if they can be rebuilt."""
    if issubclass(cls, tuple) and hasattr(cls, "n_fields"):
        return tuple  # A struct sequence, such as the result of `torch.sort`.
    base = find_layout_type(cls)
    is_known = base in (*_MUTABLE_BASES, *_IMMUTABLE_BASES, *_PLAIN_BASES)
    # pybind11's classes look like Python's, apart from their metaclass.
    return base if is_known and not type(cls).__module__.startswith("pybind11") else None


def find_layout_type(cls: type) -> Any:
    """Return the C type that gives instances of `cls` their layout."""
    c_types = (base for base in cls.__mro__ if not is_python_class(base))
    return next(t for t in c_types if t is object or t.__basicsize__ > object.__basicsize__)


@cache_by_type
def get_slots(cls: type) -> tuple[Any, ...]:
    bases = (b for b in cls.__mro__ if "__slots__" in vars(b) or b is collections.defaultdict)
    members = (member for base in bases for member in vars(base).values())
    return tuple(member for member in members if isinstance(member, types.MemberDescriptorType))


def iter_items(container: Any, base: Any) -> Iterable[Any]:
    """Return a container's items, or its alternating keys and values, as `base` stores them."""
    if hasattr(base, "items"):
        return [item for pair in base.items(container) for item in pair]
    return () if base in _PLAIN_BASES else base.__iter__(container)


def flatten(value: Any, is_node: Callable[[Any], bool]) -> tuple[Spec, list[Any], list[Any]]:
    """Return the spec of `value`, its leaves, and its mutable nodes."""
    leaves: list[Any] = []
    nodes: list[Any] = []
    return _flatten(value, is_node, leaves, nodes, {}), leaves, nodes


def _flatten(
    value: Any, is_node: Any, leaves: list[Any], nodes: list[Any], indices: dict[int, int]
) -> Spec:
    if (index := indices.get(id(value))) is not None:
        return index
    if not is_node(value):
        leaves.append(value)
        return None
    cls = type(value)
    base, context = get_native_base(cls), (is_node, leaves, nodes, indices)
    if base not in _IMMUTABLE_BASES or base is dict:
        indices[id(value)] = len(nodes)
        nodes.append(value)
    items = tuple([_flatten(item, *context) for item in iter_items(value, base)])
    if cls is base and cls in (tuple, list, dict):
        return cls, items, None, ()
    attributes = _flatten(vars(value), *context) if cls.__dictoffset__ else None
    slots = []
    for member in get_slots(cls):
        try:
            item = member.__get__(value)
        except AttributeError:
            continue
        slots.append((member, _flatten(item, *context)))
    return cls, items, attributes, tuple(slots)


def unflatten(spec: Spec, leaves: Iterable[Any]) -> tuple[Any, list[Any]]:
    """Build a value from `spec` and `leaves`. Return it, and its mutable nodes."""
    nodes: list[Any] = []
    return _unflatten(spec, iter(leaves), nodes), nodes


def _unflatten(spec: Any, leaves: Iterator[Any], nodes: list[Any], target: Any = None) -> Any:
    if spec is None:
        return next(leaves)
    if type(spec) is int:
        return nodes[spec]
    cls, item_specs, attribute_spec, slots = spec
    base = get_native_base(cls)
    if is_mutable := base not in _IMMUTABLE_BASES or base is dict:
        nodes.append(value := base.__new__(cls) if target is None else target)
    items: Any = [_unflatten(item, leaves, nodes) for item in item_specs]
    if hasattr(base, "items"):
        items = dict(zip(items[::2], items[1::2], strict=True))
    if not is_mutable:
        value = cls(items) if hasattr(cls, "n_fields") else base.__new__(cls, items)
    elif base not in _PLAIN_BASES:
        fill_container(value, base, items)
    if cls.__dictoffset__:
        # A `__dict__` that is a leaf, or that came earlier, is copied into the new one.
        attributes = _unflatten(attribute_spec, leaves, nodes, vars(value))
        vars(value).update(attributes)
    for member, item in slots:
        member.__set__(value, _unflatten(item, leaves, nodes))
    return value


def fill_container(container: Any, base: Any, items: Any) -> None:
    """Add `items` by the methods of `base`, without running those of a subclass."""
    if isinstance(items, dict):
        for key, item in items.items():
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)
