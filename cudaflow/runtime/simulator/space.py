"""The address space. Fresh memory is poisoned, and touching freed memory is a fault."""

from __future__ import annotations

import bisect
import collections
import ctypes
import mmap
from typing import Any

from .api import expect, this_thread
from .devices import MEMORY_BYTES

# As cudaMemoryType numbers them.
PINNED, DEVICE, MANAGED = 1, 2, 3

_POISONED_BYTES = 16 << 20
_MOST_GUARDS = 10_000  # Each one splits a mapping, and Linux allows 65,530 of those.
_RESERVE = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
_FIXED = 0x10
_map = ctypes.CDLL(None).mmap
_map.argtypes = ctypes.c_void_p, ctypes.c_size_t, *(ctypes.c_int,) * 3, ctypes.c_long
_map.restype = ctypes.c_ssize_t

_allocations: list[Allocation] = []
used: collections.Counter[tuple[bool, int]] = collections.Counter()


class Allocation:
    """An address range, which is never reused. It ends, within 256 bytes, at a guard page."""

    def __init__(self, nbytes: int, kind: int, *, pooled: bool = False) -> None:
        self.nbytes, self.kind, self.pooled, self.device = nbytes, kind, pooled, this_thread.device
        self._account = kind == DEVICE, self.device
        expect(used[self._account] + nbytes <= MEMORY_BYTES, 2)
        guard = mmap.PAGESIZE if len(_allocations) < _MOST_GUARDS else 0
        self._span = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._base = _map(None, self._span + guard, 0, _RESERVE, -1, 0)
        expect(self._base != -1, 2)
        self.address: int = (self._base + self._span - nbytes) & ~255
        self.mapped = self.has_alloc_node = self.has_free_node = False
        self.advice: Any = None
        bisect.insort(_allocations, self, key=lambda other: other.address)

    def map(self) -> None:
        self._protect(mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.memset(self.address, 0xFF, min(self.nbytes, _POISONED_BYTES))

    def unmap(self) -> None:
        self._protect(0)

    def _protect(self, access: int) -> None:
        used[self._account] += self.nbytes * (bool(access) - self.mapped)
        self.mapped = bool(access)
        _map(self._base, self._span, access, _RESERVE | _FIXED, -1, 0)

    def free(self) -> None:
        self.unmap()
        if not self.has_alloc_node:  # Its graph may run again.
            del _allocations[_index(self.address)]


def _index(address: int) -> int:
    return bisect.bisect(_allocations, address, key=lambda other: other.address) - 1


def find(address: int, nbytes: int = 1) -> Allocation | None:
    """The allocation with that range, or None for pageable memory."""
    found = _allocations[index] if (index := _index(address)) >= 0 else None
    if found is None or address >= found.address + found.nbytes:
        return None
    expect(address + nbytes <= found.address + found.nbytes)
    return found


def known(address: int, nbytes: int = 1) -> Allocation:
    found = find(address, nbytes)
    expect(found)
    assert found is not None
    return found
