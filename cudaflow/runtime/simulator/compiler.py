"""NVRTC, played by the host's C++ compiler."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import attrs

from ...errors import CompileError
from ..bindings import header_directories, nvrtc
from .api import compiler_api, unmodelled

_HERE = Path(__file__).parent
_OK = nvrtc.nvrtcResult.NVRTC_SUCCESS
_REWRITES = {
    r"extern\s+__shared__\s+(?:__align__\(\w+\)\s*)?([^;\[]*[\s*])(\w+)\s*\[\s*\]": (
        r"static \1* const \2 = (\1*)cudaflow_shared"
    ),
    r'asm\s+volatile\s*\("mov.u64 %0, %%globaltimer;"[^(]*\((\w+)\)\)': r"\1 = cudaflow_slept",
}
_UNMODELLED = re.compile(
    r"#\s*include\s*[<\"](cuda|cooperative|cub/|mma|thrust)[^>\"]*[>\"]|\b(asm|__asm__|__half\w*|"
    r"__nv_\w+|__\w+_sync|__syncwarp|__activemask|__cluster\w+|cooperative_groups|tex[123]D\w*)\b"
)
_IGNORED = re.compile(
    r"--?(arch|gpu-architecture|use_fast_math|lineinfo|generate-line-info|G|device-debug|"
    r"fmad|ftz|prec-div|prec-sqrt|maxrregcount|default-device|restrict|w)(=.*)?"
)
_SPELLINGS = {"--define-macro=": "-D", "--include-path=": "-I", "--std=": "-std="}
_serial = itertools.count()


class Entry(ctypes.Structure):
    """cudaflow_entry of device.h."""

    _fields_ = (
        *(("name", ctypes.c_char_p), ("run", ctypes.c_void_p)),
        *(("count", ctypes.c_long), ("sizes", ctypes.POINTER(ctypes.c_long))),
    )


# What each "cubin" stands for: its kernels by their lowered names.
images: dict[bytes, dict[bytes, Entry]] = {}


@functools.cache
def _build(source: str, flags: tuple[str, ...], mode: int, unique: int = 0) -> ctypes.CDLL:
    compiler = os.environ.get("CXX") or "c++"
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"kernel{next(_serial)}.so")
        common = "-xc++ -std=c++17 -O1 -w -shared -fPIC -fwrapv -fno-strict-aliasing -Wl,-Bsymbolic"
        command = [compiler, *common.split(), *flags, "-", "-o", str(library)]
        try:
            built = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
        except FileNotFoundError:
            raise CompileError(
                f"The simulator builds kernels with a C++ compiler, and found no {compiler!r}. "
                "Install g++, or name one in CXX."
            ) from None
        if built.returncode:
            raise subprocess.CalledProcessError(built.returncode, command, stderr=built.stderr)
        try:
            return ctypes.CDLL(str(library), mode)
        except OSError as error:
            if undefined := re.search(r"undefined symbol: (\w+)", str(error)):
                unmodelled(f"`{undefined[1]}` in kernels")
            raise


@functools.cache
def engine() -> ctypes.CDLL:
    return _build((_HERE / "engine.cpp").read_text(), ("-U_FORTIFY_SOURCE",), ctypes.RTLD_GLOBAL)


@attrs.define
class _Program:
    source: str
    expressions: list[bytes] = attrs.Factory(list)
    lowered: dict[bytes, bytes] = attrs.Factory(dict)
    outputs: dict[str, bytes] = attrs.Factory(lambda: {"ProgramLog": b"", "PTX": b""})


@compiler_api
def nvrtcVersion() -> Any:
    return _OK, 13, 0


@compiler_api
def nvrtcCreateProgram(source: bytes, name: bytes, *headers: Any) -> Any:
    return _OK, _Program(f'#line 1 "{name.decode()}"\n{source.decode()}')


@compiler_api
def nvrtcAddNameExpression(program: _Program, expression: bytes) -> Any:
    program.expressions.append(expression)
    return (_OK,)


@compiler_api
def nvrtcCompileProgram(program: _Program, count: int, options: list[bytes]) -> Any:
    flags = ["-nostdinc", "-fno-gnu-unique", "-fpermissive"]
    for option in map(bytes.decode, options):
        for long, short in _SPELLINGS.items():
            option = option.replace(long, short)
        if not option.startswith(("-D", "-U", "-I", "-std=")) and not _IGNORED.fullmatch(option):
            program.outputs["ProgramLog"] = f"unrecognized option {option} found".encode()
            return (nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION,)
        if not _IGNORED.fullmatch(option) and option[2:] not in header_directories():
            flags.append(option)
    source = program.source
    for pattern, replacement in _REWRITES.items():
        source = re.sub(pattern, replacement, source)
    entries = ", ".join(f"cudaflow_enter<&{name.decode()}>()" for name in program.expressions)
    table = f'#line 1 "__nv_name_map"\ncudaflow_entry cudaflow_entries[] = {{{entries}}};'
    text = "\n".join(((_HERE / "device.h").read_text(), source, table))
    # It would link against the host function of that name, once PyTorch has loaded its runtime.
    if re.search(r"^(?!\s*//).*\bcudaGraphLaunch\s*\(", source, re.MULTILINE):
        unmodelled("`cudaGraphLaunch` in kernels")
    engine()
    # Built afresh if it may read a file that has changed, or has variables of its own.
    stateful = re.search(r"#\s*include|__(device|constant)__[^(;]*[;=]", source)
    try:
        library = _build(text, tuple(flags), ctypes.RTLD_LOCAL, next(_serial) if stateful else 0)
    except subprocess.CalledProcessError as error:
        if found := _UNMODELLED.search(re.sub(r"//.*", "", source)):
            unmodelled(f"`{found[0]}` in kernels")
        program.outputs["ProgramLog"] = error.stderr
        return (nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION,)
    built = (Entry * len(program.expressions)).in_dll(library, "cudaflow_entries")
    program.lowered = {name: e.name for name, e in zip(program.expressions, built, strict=True)}
    program.outputs["CUBIN"] = image = b"simulated %d" % id(library)
    if re.search(r"(?<!const )__device__(?!\s+const)[^(;{]*[;=\[]", source):
        program.outputs["PTX"] = b".global .b8 variable;\nst.global.b8 [variable], 0;"
    images[image] = {entry.name: entry for entry in built}
    return (_OK,)


@compiler_api
def nvrtcGetLoweredName(program: _Program, expression: bytes) -> Any:
    return _OK, program.lowered[expression]


@compiler_api
def nvrtcDestroyProgram(program: _Program) -> Any:
    return (_OK,)


def _model_output(what: str) -> None:
    def size(program: _Program) -> Any:
        return _OK, len(program.outputs[what])

    def read(program: _Program, buffer: bytearray) -> Any:
        buffer[:] = program.outputs[what]
        return (_OK,)

    size.__name__, read.__name__ = f"nvrtcGet{what}Size", f"nvrtcGet{what}"
    compiler_api(size)
    compiler_api(read)


for _what in "ProgramLog", "CUBIN", "PTX":
    _model_output(_what)
