"""Reading parameter sizes, variables and the call graph from a cubin or PTX.

CUDA trusts both the image and the argument array, so a truncated file or a short signature would
crash the process. It has no call that reports the sizes through the runtime bindings.
"""

from __future__ import annotations

import collections
import contextlib
import re
import struct
from collections.abc import Iterator

from ..errors import BinaryError

_ELF = b"\x7fELF"
_NO_BITS = 8
_PARAMETER_RECORDS = (0x17, 0x45)  # EIATTR_KPARAM_INFO, and its form for large parameters
_FUNCTION_SYMBOL = 2  # STT_FUNC
_END_OF_DIRECT_CALLS = -2  # In .nv.callgraph. The later records describe function pointers.


@contextlib.contextmanager
def _translate_parse_errors() -> Iterator[None]:
    try:
        yield
    except (struct.error, LookupError, UnicodeError) as error:
        raise BinaryError(f"The cubin or PTX is truncated or damaged: {error}") from None


def parameter_sizes(image: bytes, symbol: str) -> list[int]:
    """The size of each parameter of the kernel `symbol`."""
    with _translate_parse_errors():
        kernels = _cubin_kernels(image) if image.startswith(_ELF) else _ptx_kernels(image)
    if symbol not in kernels:
        raise BinaryError(
            f"The binary has no kernel {symbol!r}. Its kernels: {', '.join(kernels) or 'none'}."
        )
    return kernels[symbol]


def has_globals(image: bytes) -> bool:
    """Whether a cubin or PTX may have variables, textures or surfaces that its kernels share."""
    if image.startswith(_ELF):
        return b".nv.global" in image
    if re.search(rb"\s(tex|tld4|suld|sust|sured)\.\w", image):
        return True
    names = re.findall(
        rb"^[ \t]*(?:\.\w+\s+)?\.global\s[^;=\[]*?([\w$]+)\s*[;=\[]", image, re.MULTILINE
    )
    # Not string literals, the tables of CUDA's math functions, or constants that no code loads.
    mentions = collections.Counter(re.findall(rb"[\w$]+", image)) if names else {}
    own = (name for name in names if not name.startswith((b"$str", b"__unnamed", b"__cudart_")))
    return any(mentions[name] > 1 for name in own)


def read_call_graph(image: bytes) -> dict[str, set[str]]:
    """Return the direct callees of each function that a cubin or PTX defines or imports."""
    with _translate_parse_errors():
        return _read_cubin_calls(image) if image.startswith(_ELF) else _read_ptx_calls(image)


def _strip_comments(ptx: bytes) -> str:
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", ptx.decode(), flags=re.DOTALL)


def _read_ptx_calls(image: bytes) -> dict[str, set[str]]:
    # In declarations and in calls, the name follows an optional list of return values.
    statement = r"(\.entry|\.func|\bcall(?:\.uni)?)(?:\s*\([^)]*\)[\s,]*|\s+)([\w$]+)"
    callees: dict[str, set[str]] = {}
    current_callees: set[str] = set()
    for keyword, name in re.findall(statement, _strip_comments(image)):
        if keyword.startswith("call"):
            current_callees.add(name)
        else:
            current_callees = callees.setdefault(name, set())
    return callees


def _read_cubin_calls(image: bytes) -> dict[str, set[str]]:
    sections = _read_sections(image)
    strings = bytes(sections[".strtab"])
    names = {
        index: _read_string(strings, offset)
        for index, (offset, info) in enumerate(struct.iter_unpack("<IB19x", sections[".symtab"]))
        if info & 0xF == _FUNCTION_SYMBOL
    }
    callees = {name: set[str]() for name in names.values()}
    for caller, callee in struct.iter_unpack("<ii", sections.get(".nv.callgraph", b"")):
        if callee == _END_OF_DIRECT_CALLS:
            break
        if caller in names and callee in names:
            callees[names[caller]].add(names[callee])
    return callees


def _ptx_kernels(image: bytes) -> dict[str, list[int]]:
    if not re.search(rb"^\s*\.version\s", image, re.MULTILINE):
        raise BinaryError("The binary is neither a cubin nor PTX.")
    text = _strip_comments(image)
    declaration = re.compile(r"\.[busf](\d+)\b[^,\[]*(?:\[\s*(\d+)\s*\])?")
    return {
        name: [int(bits) // 8 * int(count or 1) for bits, count in declaration.findall(parameters)]
        for name, parameters in re.findall(r"\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?", text)
    }


def _read_string(data: bytes, offset: int) -> str:
    return data[offset : data.find(b"\0", offset)].decode()


def _read_sections(image: bytes) -> dict[str, memoryview]:
    programs, table, program_size, program_count, entry_size, count, names_index = (
        struct.unpack_from("<QQ6xHHHHH", image, 32)
    )
    sections = [struct.unpack_from("<II16xQQ", image, table + i * entry_size) for i in range(count)]
    ends = [programs + program_size * program_count, table + entry_size * count]
    ends += [start + size for _, kind, start, size in sections if kind != _NO_BITS and kind < 2**30]
    if max(ends) > len(image):
        raise IndexError(f"it has {len(image)} of {max(ends)} bytes")
    names_start, view = sections[names_index][2], memoryview(image)
    return {
        _read_string(image, names_start + name_offset): view[start : start + size]
        for name_offset, _, start, size in sections
    }


def _cubin_kernels(image: bytes) -> dict[str, list[int]]:
    return {
        name.removeprefix(".nv.info."): _sizes_in(records)
        for name, records in _read_sections(image).items()
        if name.startswith(".nv.info.")
    }


def _sizes_in(records: memoryview) -> list[int]:
    sizes = {}
    position = 0
    while position < len(records):
        form, kind, length = struct.unpack_from("<BBH", records, position)
        position += 4
        if kind in _PARAMETER_RECORDS:
            ordinal, bits = struct.unpack_from("<4xH2xI", records, position)
            sizes[ordinal] = bits >> 18 if kind == _PARAMETER_RECORDS[0] else bits & 0xFFFF
        position += length if form == 4 else 0  # Other forms have their value in `length`.
    return [sizes[ordinal] for ordinal in sorted(sizes)]
