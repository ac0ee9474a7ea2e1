"""Reading the operands of a running frame's next instruction.

`sys.monitoring` says which instruction runs next, but not on what. CPython keeps a frame's locals
and value stack in one array. Its offset is found by searching a probe frame for known objects, and
the stack depth at each instruction follows from the bytecode, as it does in the compiler.
"""

from __future__ import annotations

import _ctypes
import ctypes
import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

_WORD_SIZE = ctypes.sizeof(ctypes.c_void_p)
# In a frame object, the pointer to the interpreter's frame follows the header and `f_back`.
_FRAME_POINTER_OFFSET = object.__basicsize__ + _WORD_SIZE
_MAX_HEADER_WORDS = 14
# From Python 3.14, the low bits of a slot mark a borrowed reference (1) or an integer (3).
_TAG_MASK = 3
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_TERMINATORS = frozenset(
    [
        "RETURN_VALUE",
        "RETURN_CONST",
        "RAISE_VARARGS",
        "RERAISE",
        "JUMP_FORWARD",
        "JUMP_BACKWARD",
        "JUMP_BACKWARD_NO_INTERRUPT",
    ]
)

# The value of an empty slot, such as a call's missing `self`.
NULL = object()

_read_word = ctypes.c_size_t.from_address


@functools.cache
def _get_array_type(count: int) -> Any:
    return ctypes.c_size_t * count


def _get_frame_address(frame: FrameType) -> int:
    return _read_word(id(frame) + _FRAME_POINTER_OFFSET).value


@functools.cache
def _find_locals_offset() -> int:
    def probe(first: object, second: object) -> int:
        address = _get_frame_address(sys._getframe())
        for offset in range(0, _MAX_HEADER_WORDS * _WORD_SIZE, _WORD_SIZE):
            words = (ctypes.c_size_t * 2).from_address(address + offset)
            if (words[0] & ~_TAG_MASK, words[1] & ~_TAG_MASK) == (id(first), id(second)):
                return offset
        raise NotImplementedError("this interpreter's frames have an unknown layout")

    return probe(object(), object())


def is_supported() -> bool:
    """Return whether this interpreter is one on which the layout has been tested."""
    return (
        sys.implementation.name == "cpython"
        and sys.version_info < (3, 16)
        and ("t" not in getattr(sys, "abiflags", ""))
    )


def read_slots(frame: FrameType, start: int, count: int) -> list[Any]:
    """Return `count` entries of the array of locals and stack. They must all be in use."""
    address = _get_frame_address(frame) + _find_locals_offset() + start * _WORD_SIZE
    return [
        _ctypes.PyObj_FromPtr(word & ~_TAG_MASK)
        if word > _TAG_MASK and word & _TAG_MASK != _TAG_MASK
        else NULL
        for word in _get_array_type(count).from_address(address)[:]
    ]


def count_locals(code: CodeType) -> int:
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


def compute_stack_depths(code: CodeType) -> dict[int, int]:
    """Return the depth of the value stack before each reachable instruction, by its offset."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    indices = {instruction.offset: index for index, instruction in enumerate(instructions)}
    # A handler starts with the exception on the stack, and perhaps the offset that raised it.
    pending = [
        (entry.target, entry.depth + 1 + entry.lasti) for entry in bytecode.exception_entries
    ]
    pending.append((0, 0))
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for instruction in map(instructions.__getitem__, range(indices[offset], len(instructions))):
            if instruction.offset in depths:
                if depths[instruction.offset] != depth:
                    raise NotImplementedError(f"{code.co_qualname} has an inconsistent stack")
                break
            depths[instruction.offset] = depth
            opcode, argument = instruction.opcode, instruction.arg
            if opcode in _JUMPS:
                jump_depth = depth + dis.stack_effect(opcode, argument, jump=True)
                pending.append((instruction.argval, jump_depth))
            if instruction.opname in _TERMINATORS:
                break
            # A generator's first resumption pushes the value that was sent.
            is_start = instruction.opname == "RETURN_GENERATOR"
            depth += 1 if is_start else dis.stack_effect(opcode, argument, jump=False)
    return depths
