"""What a node does. Streams, graphs and executables share these values."""

from __future__ import annotations

import ctypes
from typing import Any

import attrs
import numpy as np

from ..bindings import rt
from . import space
from .api import expect, unmodelled
from .scheduler import Action

# As cudaGraphNodeType numbers them.
KERNEL, MEMCPY, MEMSET, HOST, CHILD, EMPTY, WAIT, RECORD, SIGNAL, SEMAPHORE, ALLOC, FREE = range(12)
CONDITIONAL = 13


@attrs.frozen(eq=False)
class Work:
    """`params` is what its getter returns, and `subject` is its event, allocation and so on."""

    kind: int
    action: Action | None = None
    params: Any = None
    subject: Any = None


def _check_alive(*allocations: space.Allocation | None) -> None:
    expect(all(allocation is None or allocation.mapped for allocation in allocations), 700)


def copy(dst: int, src: int, nbytes: int, direction: Any, staged: Any = None) -> Work:
    expect(dst and src and nbytes)
    ends = space.find(dst, nbytes), space.find(src, nbytes)
    params = rt.cudaMemcpy3DParms()
    params.dstPtr.ptr, params.srcPtr.ptr, params.kind = dst, src, direction
    params.extent.width, params.extent.height, params.extent.depth = nbytes, 1, 1

    def run() -> None:
        _check_alive(*ends)
        ctypes.memmove(dst, staged or src, nbytes)

    return Work(MEMCPY, run, params, ends)


def fill(given: Any) -> Work:
    dst, value, size, count = int(given.dst), given.value, given.elementSize, given.width
    if given.height != 1:
        unmodelled("two-dimensional fills")
    expect(count and size in (1, 2, 4) and not dst % size)
    allocation = space.known(dst, count * size)

    def run() -> None:
        _check_alive(allocation)
        np.frombuffer((ctypes.c_char * (count * size)).from_address(dst), f"u{size}")[:] = value

    return Work(MEMSET, run, fill_params(dst, value, size, count))


def fill_params(dst: int, value: int, size: int, count: int) -> Any:
    params = rt.cudaMemsetParams()
    params.dst, params.value, params.elementSize = dst, value, size
    params.width, params.height = count, 1
    return params


def host(function: Any, data: Any) -> Work:
    params = rt.cudaHostNodeParams()
    params.fn, params.userData = int(function), int(data)
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(function))
    return Work(HOST, lambda: entry(int(data)), params)
