"""What an operation is known to touch, and what it may touch unseen."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from ..elements import DType
from ..kernels.signature import Parameter, Symbolic
from ..resources.blocks import Region
from .callback import Call
from .kernel import BoundKernel
from .operation import Operation
from .transfer import Copy, Fill

_ADDRESSES = range(1 << 32, 1 << 57)


class Span(NamedTuple):
    """Bytes that are read, or written and perhaps read. What is not memory has negative ones."""

    start: int
    end: int
    writes: bool
    subject: object

    @classmethod
    def of(cls, region: Region, writes: bool) -> Span:
        return cls(region.handle, region.handle + region.nbytes, writes, region)

    @classmethod
    def of_condition(cls, condition: Symbolic, writes: bool) -> Span:
        handle = int(condition._native.handle)
        return cls(~handle, -handle, writes, "a condition")

    def conflicts(self, other: Span) -> bool:
        overlaps = self.start < other.end and other.start < self.end
        return overlaps and (self.writes or other.writes)


class Footprint(NamedTuple):
    spans: tuple[Span, ...] = ()
    # Why the spans are not the whole story, and which other memory it may then reach.
    opacity: str | None = None
    reach: Literal["none", "host", "any"] = "none"
    # The raw addresses among its arguments, and those of its empty views, which may mark an end.
    words: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()


FOREIGN = Footprint((), "another library added it", "any")


def footprint(operation: Operation) -> Footprint:
    if isinstance(operation, BoundKernel):
        return _of_launch(operation)
    if isinstance(operation, Copy | Fill):
        if not operation.dst.nbytes:
            return Footprint()
        read = (Span.of(operation.src, False),) if isinstance(operation, Copy) else ()
        return Footprint((Span.of(operation.dst, True), *read))
    if isinstance(operation, Call):
        return Footprint((), "it calls the host", "host")
    return Footprint((), "it uses an event")


def is_scalar_change(old: Operation, new: Operation) -> bool:
    """Whether `new` differs from `old` only in scalars that cannot be addresses."""
    if not (type(old) is BoundKernel and type(new) is BoundKernel and old.natives is new.natives):
        return False
    if new.function.may_cast:
        for old_value, new_value in zip(old.operands, new.operands, strict=True):
            if old_value is not new_value and (_is_address(old_value) or _is_address(new_value)):
                return False
    return True


def _is_address(value: object) -> bool:
    return isinstance(value, (int, np.integer)) and int(value) in _ADDRESSES


def _of_launch(launch: BoundKernel) -> Footprint:
    function, spans, words, ends = launch.function, [], list[int](), []
    blindness = "its code has __device__ variables or textures" if function.has_globals else None
    offset = 0
    for operand, parameter in zip(launch.operands, function.signature.parameters, strict=True):
        if type(operand) is Region:
            if operand.nbytes:
                spans.append(Span.of(operand, not parameter.const))
            else:
                ends.append(operand.handle)
            if operand.nbytes >= 8 and _may_hold_pointers(
                parameter, operand.dtype, function.may_cast
            ):
                blindness = f"{operand!r} may hold pointers"
        elif isinstance(operand, Symbolic):
            spans.append(Span.of_condition(operand, True))
        elif parameter.pointer and operand:
            words.append(operand)
            if parameter.dtype is None or _may_hold_pointers(
                parameter, parameter.dtype, function.may_cast
            ):
                blindness = "it is given the raw address of what may be pointers"
        elif not parameter.pointer and parameter.size >= 8:
            offsets = _word_offsets(parameter, operand)
            found = (struct.unpack_from("Q", launch.packed, offset + at)[0] for at in offsets)
            addresses = [word for word in found if word in _ADDRESSES]
            if addresses and (parameter.dtype is None or function.may_cast):
                words += addresses
                blindness = "it is given a raw address"
        offset += parameter.size
    opacity = None if spans or ends else "it has no memory operand"
    opacity = blindness or ("it is given a raw address" if words else opacity)
    return Footprint(
        tuple(spans), opacity, "any" if blindness else "none", tuple(words), tuple(ends)
    )


def _has_words(dtype: DType) -> bool:
    """Whether an element has 64-bit integers, or bytes that NumPy knows nothing about."""
    if dtype.fields:
        return any(_has_words(field[0].base) for field in dtype.fields.values())
    return dtype.kind in "iuV" and dtype.itemsize >= 8


def _may_hold_pointers(parameter: Parameter, dtype: DType, may_cast: bool) -> bool:
    if parameter.type_name == "void*":
        return True
    if parameter.dtype is None and parameter.itemsize:
        return _has_words(dtype)
    return may_cast and ((dtype.itemsize == 1 and dtype.kind != "b") or _has_words(dtype))


def _word_offsets(parameter: Parameter, value: Any) -> Iterator[int]:
    """Where a value that is passed whole has 64-bit integers."""
    if parameter.dtype is None:
        pending = [(np.asarray(value).dtype, 0)]
    else:
        pending = [(np.dtype((parameter.dtype, parameter.size // parameter.dtype.itemsize)), 0)]
    for dtype, start in pending:
        if dtype.fields:
            pending += [(field[0], start + field[1]) for field in dtype.fields.values()]
        elif _has_words(dtype.base):
            yield from range(start + -start % 8, start + dtype.itemsize - 7, 8)
