"""A kernel's parameters, and the checking and packing of arguments for them."""

from __future__ import annotations

import functools
import itertools
import numbers
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from ..elements import (
    BFLOAT16,
    DType,
    check_source_dtype,
    element_type,
    is_extension_dtype,
    scalar_bytes,
    snapshot,
    type_name,
)
from ..ownership import Native
from ..resources.addresses import (
    MAX_ADDRESS,
    MIN_ADDRESS,
    find_allocation,
    published_addresses,
    resolve_pointer,
)
from ..resources.blocks import Block, Region, pointer_attributes
from ..resources.memory import as_region
from ..values import integer

_SCALARS = {
    **{"bool": "?", "char": "b", "signed char": "b", "unsigned char": "B"},
    **{"short": "h", "unsigned short": "H", "int": "i", "unsigned int": "I"},
    **{"long": "l", "unsigned long": "L", "long long": "q", "unsigned long long": "Q"},
    **{"float": "f", "double": "d", "__half": "e"},
}
_ALIASES = {
    **{f"int{bits}_t": f"i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}_t": f"u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{"unsigned": "I", "size_t": "u8", "half": "e", "cudaGraphConditionalHandle": "u8"},
}
_DTYPES: dict[str, DType] = {name: np.dtype(code) for name, code in (_SCALARS | _ALIASES).items()}
_DTYPES["__nv_bfloat16"] = BFLOAT16

# CUDA's vector types, such as float4: the type of a component, and how many there are.
_VECTORS: dict[str, tuple[DType, int]] = {
    f"{name.replace('unsigned ', 'u').replace(' ', '')}{count}": (_DTYPES[name], count)
    for name in [*_SCALARS, "__nv_bfloat16"]
    for count in range(1, 5)
}

_NUMBERS = frozenset((int, float, bool, *(np.dtype(code).type for code in "bhilqBHILQefd")))
_PLAIN = _NUMBERS | {bytes}


def _is_struct_like(dtype: DType) -> bool:
    """Return whether CUDA C++ declares an element as a struct, as it does a complex or a float8."""
    return dtype.kind in "Vc" or is_extension_dtype(dtype)


@attrs.frozen
class Parameter:
    """One parameter of a kernel. For a pointer, the fields describe what it points to.

    `dtype` is that of a number or of a vector's components, and None for a struct or void.
    """

    type_name: str
    dtype: DType | None
    itemsize: int
    alignment: int
    pointer: bool = False
    const: bool = False

    @classmethod
    def named(cls, name: str, size: int, alignment: int, pointer: bool, const: bool) -> Parameter:
        """The parameter that the compiler described so."""
        dtype, count = _VECTORS.get(name) or (_DTYPES.get(name), 1)
        if dtype is not None and dtype.itemsize * count != size:
            dtype = None  # The user's own type, with a familiar name.
        return cls(name, dtype, size, alignment, pointer, const)

    @classmethod
    def stated(cls, spelling: str | DTypeLike) -> Parameter:
        """From a C declaration such as "const float* x", or from the dtype of a value."""
        if not isinstance(spelling, str):
            dtype = element_type(spelling)
            is_number = dtype.kind in "biuf" or dtype == BFLOAT16 or is_extension_dtype(dtype)
            number = dtype if is_number else None
            return cls(type_name(dtype), number, dtype.itemsize, 1)
        declaration = re.sub("&+", "*", spelling)  # A reference is passed as an address.
        target, star, _ = declaration.partition("*")
        words = [word for word in target.split() if word not in ("const", "volatile")]
        const = bool(star) and "const" in target.split()
        if declaration.count("*") > 1:
            return cls("void*", np.dtype("u8"), 8, 8, pointer=True)
        if star and words == ["void"]:
            return cls("void", None, 0, 1, True, const)
        # A value's last word may be the parameter's name.
        for name in " ".join(words), " ".join(words[:-1]):
            dtype_, count = _VECTORS.get(name) or (_DTYPES.get(name), 1)
            if dtype_ is not None and (name == " ".join(words) or words[-1] not in _DTYPES):
                size = dtype_.itemsize * count
                alignment = dtype_.itemsize if count == 3 else min(size, 16)
                return cls(name, dtype_, size, alignment, bool(star), const)
        raise ValueError(
            f"Unknown type in the signature: {spelling.strip()!r}. State a pointer to a struct as "
            "'void*', and a struct as its NumPy dtype in a list."
        )

    @property
    def size(self) -> int:
        """The bytes that the argument takes."""
        return 8 if self.pointer else self.itemsize

    @property
    def is_number(self) -> bool:
        return not self.pointer and self.dtype is not None and self.dtype.itemsize == self.itemsize

    @property
    def word_count(self) -> int:
        """The number of aligned 64-bit words that may hold an address in a by-value argument."""
        dtype = self.dtype
        has_words = dtype is None or (dtype.kind in "iu" and dtype.itemsize == 8)
        return self.itemsize // 8 if has_words and not self.pointer else 0

    def __str__(self) -> str:
        return f"{'const ' * self.const}{self.type_name}{'*' * self.pointer}"

    def accept_pointer(self, value: object, device: int) -> Region | int:
        """The region that `value` is, or the raw address."""
        if value is None:
            return 0
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            return integer(value, "an address", 0, 2**64 - 1)
        region = as_region(value, device)
        if region.block.space == "pageable":
            raise TypeError("the GPU cannot reach pageable memory: use DeviceMemory.from_numpy()")
        region.check_device(device)
        if region.dtype is not self.dtype and not self._points_to(region.dtype):
            raise TypeError(f"got {region!r}; view() changes a dtype on purpose")
        if region.handle % self.alignment:
            raise ValueError(f"{region!r} is not aligned to {self.alignment} bytes")
        if region.readonly and not self.const:
            raise ValueError(f"{region!r} is read-only, and the pointer is not const")
        return region

    def _points_to(self, dtype: DType) -> bool:
        if not self.itemsize:
            return True  # void, or a type that is only declared
        if self.dtype is not None and self.dtype == dtype:
            return True
        if self.type_name in ("char", "void*"):
            return dtype.kind in "iuS" and dtype.itemsize == self.itemsize
        if self.dtype is not None and self.dtype.itemsize == self.itemsize:
            return False
        return _is_struct_like(dtype) and dtype.itemsize == self.itemsize

    def value_bytes(self, value: Any) -> bytes:
        """`value` as a number, vector or struct that is passed by value."""
        dtype = self.dtype
        if dtype is not None and self.is_number:
            return scalar_bytes(value, dtype)
        if dtype is not None and isinstance(value, tuple | list):
            data = b"".join(scalar_bytes(component, dtype) for component in value)
        elif isinstance(value, np.generic | np.ndarray) and _is_struct_like(value.dtype):
            check_source_dtype(value.dtype)
            data = np.asarray(value, value.dtype.newbyteorder("=")).tobytes()
            element_type(value.dtype)
        else:
            wanted = "a NumPy record" if dtype is None else "a tuple or a NumPy record"
            raise TypeError(f"expected {wanted}, not {type(value).__name__}")
        if len(data) != self.itemsize:
            raise TypeError(
                f"it has {self.itemsize} bytes and the value has {len(data)}; "
                "np.dtype(..., align=True) pads a record as C does"
            )
        return data


@functools.cache
def _kind(parameter: Parameter, device: int) -> object:
    """One token for all parameters that accept the same regions. It hashes quickly."""
    return object()


def _resolve_address(address: int) -> list[Block]:
    """Check a raw pointer argument, and return its allocation if cudaflow owns that."""
    if (block := resolve_pointer(address)) is not None:
        return [block]
    if pointer_attributes(address).device_address is None:
        raise TypeError(f"expected memory, and {address} is no address that the GPU knows")
    return []


class Symbolic:
    """An argument that stands for a 64-bit handle, which `_native` owns."""

    __slots__ = ()
    _native: Native


class Signature:
    """Checks a kernel's arguments, and lays them out one after another."""

    def __init__(self, kernel: str, parameters: Iterable[Parameter]) -> None:
        self.kernel = kernel
        self.parameters = tuple(parameters)
        codes = [self._code(parameter) for parameter in self.parameters]
        self._layout = struct.Struct("=" + "".join(codes))
        # struct.pack checks plain numbers by itself, and much faster than Python code would.
        numbered = list(enumerate(self.parameters))
        self._pointers: dict[int, list[tuple[int, Parameter, object]]] = {}
        ends = [0, *itertools.accumulate(parameter.size for parameter in self.parameters)]
        self._numbers: dict[int, tuple[int, int, Callable[[Any], bytes], int]] = {
            i: (ends[i], ends[i + 1], struct.Struct(f"={codes[i]}").pack, p.word_count)
            for i, p in numbered
            if not (p.pointer or codes[i].endswith("s"))
        }
        # Reads the words of the packed arguments that may be addresses, if there are any.
        word_codes = [f"{p.word_count}Q{p.size - 8 * p.word_count}x" for p in self.parameters]
        has_words = any(parameter.word_count for parameter in self.parameters)
        self._words = struct.Struct("=" + "".join(word_codes)) if has_words else None
        self._encoded = [(i, p) for i, p in numbered if codes[i].endswith("s")]

    @classmethod
    def stated(cls, kernel: str, signature: str | Sequence[str | DTypeLike]) -> Signature:
        if isinstance(signature, str):
            inside = re.sub(r"^\s*\((.*)\)\s*$", r"\1", signature, flags=re.DOTALL)
            signature = inside.split(",") if inside.strip() not in ("", "void") else []
        return cls(kernel, map(Parameter.stated, signature))

    @staticmethod
    def _code(parameter: Parameter) -> str:
        dtype = parameter.dtype
        if parameter.pointer:
            return "Q"
        if (
            dtype is None
            or not parameter.is_number
            or dtype.kind not in "iuf"
            or is_extension_dtype(dtype)
        ):
            return f"{parameter.size}s"
        if dtype.kind == "f":
            return dtype.char
        code = {1: "b", 2: "h", 4: "i", 8: "q"}[dtype.itemsize]
        return code.upper() if dtype.kind == "u" else code

    def __str__(self) -> str:
        return f"{self.kernel}({', '.join(map(str, self.parameters))})"

    def _kinds(self, device: int) -> list[tuple[int, Parameter, object]]:
        pointers = [(i, p, _kind(p, device)) for i, p in enumerate(self.parameters) if p.pointer]
        return self._pointers.setdefault(device, pointers)

    def _find_allocations(self, packed: bytes) -> list[Block]:
        """Return the allocations that the integers and structs among the arguments point into."""
        return [
            block
            for word in (self._words.unpack(packed) if self._words else ())
            if MIN_ADDRESS <= word < MAX_ADDRESS and (block := find_allocation(word)) is not None
        ]

    def repack(self, packed: bytes, position: int, value: Any) -> bytes | None:
        """`packed` with one plain number changed, or None if that is not what `value` is there.

        It is also None if the change affects which allocations the arguments retain.
        """
        if (place := self._numbers.get(position)) is None or type(value) not in _NUMBERS:
            return None
        try:
            repacked = packed[: place[0]] + place[2](value) + packed[place[1] :]
        except (struct.error, OverflowError):
            return None
        if place[3] and published_addresses:
            old_value = int.from_bytes(packed[place[0] : place[1]], "little")
            for word in old_value, int(value):
                if MIN_ADDRESS <= word < MAX_ADDRESS and find_allocation(word) is not None:
                    return None
        return repacked

    def pack(self, args: Sequence[Any], device: int) -> tuple[bytes, list[Any], list[Native]]:
        """The packed arguments, the arguments with regions for memory, and what they need."""
        if len(args) != len(self.parameters):
            raise TypeError(f"{self} takes {len(self.parameters)} arguments, not {len(args)}")
        operands, raw = list(args), list(args)
        natives: list[Native] = []
        position = 0
        try:
            for position, parameter, kind in self._pointers.get(device) or self._kinds(device):
                operand = getattr(value := args[position], "_state", value)
                if type(operand) is not Region or kind not in operand.fits:
                    operand = parameter.accept_pointer(value, device)
                    if isinstance(operand, int):
                        operands[position] = raw[position] = operand
                        natives += _resolve_address(operand) if operand else ()
                        continue
                    operand.fits.add(kind)
                operands[position], raw[position] = operand, operand.handle
                natives.append(operand.block)
            for position, parameter in self._encoded:
                raw[position] = parameter.value_bytes(args[position])
                operands[position] = snapshot(args[position])
            try:
                # struct would also read a one-element tensor, which is a hidden synchronization.
                if _PLAIN.issuperset(map(type, raw)):
                    packed = self._layout.pack(*raw)
                    if published_addresses and self._words:
                        natives += self._find_allocations(packed)
                    return packed, operands, natives
            except (struct.error, OverflowError, TypeError):
                pass
            # One at a time, to convert what struct will not, or to find the culprit.
            parts = []
            for position, parameter in enumerate(self.parameters):
                value = args[position]
                if parameter.pointer:
                    parts.append(struct.pack("Q", raw[position]))
                elif isinstance(value, Symbolic) and parameter.dtype == np.uint64:
                    parts.append(struct.pack("Q", int(value._native.handle)))
                    natives.append(value._native)
                else:
                    parts.append(parameter.value_bytes(value))
                    operands[position] = snapshot(value)
            packed = b"".join(parts)
            if published_addresses:
                natives += self._find_allocations(packed)
            return packed, operands, natives
        except (TypeError, ValueError) as error:
            where = f"Argument {position} of {self.kernel} ({self.parameters[position]})"
            error.args = (f"{where}: {error}",)
            raise
