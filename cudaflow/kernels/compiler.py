"""Compiling CUDA C with NVRTC, which also reports the kernel's parameters."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs

from ..errors import CompileError
from ..runtime import BINDINGS_VERSION, header_directories, nvrtc
from .binary import has_globals
from .signature import Parameter, Signature

# What describe.cuh says of a parameter.
# Size, alignment, the first parameter of the same type (mangling abbreviates repeats), whether it
# is a pointer, whether to const, and the start of the mangled type.
_DESCRIPTION = re.compile(r"Ly7(\d{9})(\d{3})(\d{4})(\d)(\d)E(?=(.{1,400}))")
_MANGLED = {
    **{"v": "void", "b": "bool", "c": "char", "a": "signed char", "h": "unsigned char"},
    **{"s": "short", "t": "unsigned short", "i": "int", "j": "unsigned int", "l": "long"},
    **{"m": "unsigned long", "x": "long long", "y": "unsigned long long"},
    **{"f": "float", "d": "double", "P": "void*"},
}
# Every way to spell a pointer type outside a declaration, to pun, or to hide either.
_CASTS = re.compile(
    r"\*([\s&]|const|volatile|__restrict_*)*(>|\)\s*[\w(\[&*])|"
    r"\b(typedef|using|define)\b[^;\n]*\*\s*(\w+\s*)?([;,\[)]|$)|-D\S*\*|"
    r"\b(reinterpret_cast|decltype|union|memcpy|asm|__builtin_bit_cast)\b|"
    r"#\s*include\s*(?!\s|<(cuda|cooperative_groups|mma))",
    re.MULTILINE,
)
_NAME = re.compile(r"[\w:]+\s*(<[\w:<>,*&+\-() ]*>)?")


@attrs.frozen
class Compiled:
    """A binary, and the name and signature of one kernel in it."""

    image: bytes = attrs.field(repr=False)
    symbol: str
    signature: Signature
    has_globals: bool
    # Whether its code may turn an integer or bytes in memory into a pointer.
    may_cast: bool


def compile_kernel(source: str, name: str, options: Sequence[str], architecture: str) -> Compiled:
    """Compile to a cubin, since a driver cannot load the PTX of a newer NVRTC."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a kernel's name, such as 'axpy' or 'ns::scale<float>'")
    if "\0" in source:
        raise ValueError("The source contains a NUL character: is it UTF-16, or a binary?")
    if not any(option.startswith(("-arch", "--gpu-architecture")) for option in options):
        options = [*options, f"--gpu-architecture={architecture}"]
    flags = [flag.encode() for flag in (*options, *(f"-I{path}" for path in header_directories()))]
    expressions = [name.encode(), f"cudaflow_report<decltype(cudaflow_describe(&{name}))>".encode()]

    program = _create_program(f"{_describer()}#line 1\n{source}")
    try:
        for expression in expressions:
            _checked(nvrtc.nvrtcAddNameExpression, program, expression)
        (error,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if error:
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            # NVRTC compiles name expressions as a file of their own, after the source.
            misnamed = log.startswith("__nv_name_map")
            cause = "the source has no such __global__ function" if misnamed else error.name
            raise CompileError(f"Could not compile {name} ({cause}):\n{log}", log)
        symbol, report = (
            _checked(nvrtc.nvrtcGetLoweredName, program, expression).decode()
            for expression in expressions
        )
        image, ptx = _output(program, "CUBIN"), _output(program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if not image:
        raise CompileError(f"The options for {name} gave no cubin: name a real GPU, such as sm_90")
    may_cast = bool(_CASTS.search(" ".join((source, name, *options))))
    return Compiled(image, symbol, Signature(name, _parameters(report)), has_globals(ptx), may_cast)


def nvrtc_version() -> tuple[int, int]:
    """Raises `CompileError`, saying what to install, if there is no NVRTC."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # Its type depends on the versions of the bindings and pathfinder.
        raise CompileError(
            "NVRTC, which compiles kernels, is not installed. Install cudaflow with its "
            f"cu{BINDINGS_VERSION[:2]} extra."
        ) from error
    return major, minor


@functools.cache
def _describer() -> str:
    return Path(__file__).with_name("describe.cuh").read_text()


def _create_program(source: str) -> Any:
    nvrtc_version()
    return _checked(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])


def _checked(function: Callable[..., Any], *args: Any) -> Any:
    error, *outputs = function(*args)
    if error:
        raise CompileError(f"{function.__name__} returned {error.name}")
    return outputs[0] if outputs else None


def _output(program: Any, what: str) -> bytes:
    buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size"), program))
    if buffer:
        _checked(getattr(nvrtc, f"nvrtcGet{what}"), program, buffer)
    return bytes(buffer)


def _parameters(report: str) -> list[Parameter]:
    found = _DESCRIPTION.findall(report)
    return [
        Parameter.named(
            _type_name(found[int(first)][-1]), int(size), int(align), p == "1", c == "1"
        )
        for size, align, first, p, c, _ in found
    ]


def _type_name(mangled: str) -> str:
    if mangled[0] in _MANGLED:
        return _MANGLED[mangled[0]]
    # A class: one length-prefixed name, or after N several, of which the last is its own.
    name, rest = "struct", re.sub(r"^N(S[0-9A-Z]*_|St)?", "", mangled)
    while length := re.match(r"\d+", rest):
        name, rest = rest[length.end() :][: int(length[0])], rest[length.end() + int(length[0]) :]
        if mangled[0] != "N":
            break
    return name
