"""Checks and conversions of the plain values that users pass in."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, dataclass_transform

import attrs

type ShapeLike = SupportsIndex | Iterable[SupportsIndex]

LARGEST_SIZE = 2**63 - 1


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(attrs.field,))
def record[T](cls: type[T]) -> type[T]:
    """For what hot paths make. Only mypy keeps it frozen, since attrs takes 0.1 µs a field to."""
    return attrs.define(
        cls, eq=False, repr=False, on_setattr=attrs.setters.NO_OP, weakref_slot=False
    )


def integer(value: Any, what: str, low: int, high: int) -> int:
    """`value` as an int from `low` to `high`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if not low <= number <= high:
        raise ValueError(f"{what} must be from {low} to {high}, not {number}")
    return number


def integers(value: Any, what: str, low: int, high: int) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    if type(value) is int and low <= value <= high:
        return (value,)
    several = (
        isinstance(value, Iterable) and getattr(value, "ndim", 1) != 0 and type(value) is not str
    )
    return tuple(integer(item, what, low, high) for item in (value if several else (value,)))


def choice[T](value: Any, what: str, options: Mapping[str, T]) -> T:
    """What `options` has for the name `value`."""
    if isinstance(value, str) and value in options:
        return options[value]
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{what} must be one of {', '.join(map(repr, options))}, not {value!r}")


def instance[T](value: Any, what: str, kind: type[T]) -> T:
    """`value`, if it is a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")
    return value
