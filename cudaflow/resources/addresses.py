"""The index from raw addresses to the cudaflow allocations that contain them."""

from __future__ import annotations

import collections
import functools
import gc
import weakref
from typing import TYPE_CHECKING

from ..errors import ClosedError
from ..locks import Lock
from ..ownership import Native
from ..ranges import RangeIndex

if TYPE_CHECKING:
    from .blocks import Block

# The range of CUDA's unified address space. Sizes and counters are below it.
MIN_ADDRESS, MAX_ADDRESS = 1 << 32, 1 << 57

type _Entry = tuple[int, int, weakref.ref[Block]]

_lock = Lock(reentrant=True)
_index = RangeIndex[_Entry]()
# By the start address of the allocation.
_entries: dict[int, _Entry] = {}
# Finalizers leave the removal to the next caller, since they may interrupt an update of `_index`.
_freed_entries: collections.deque[_Entry] = collections.deque()

# The start addresses of the allocations whose address user code may have stored in other data.
# While it is empty, arguments and uploads are not scanned.
published_addresses: set[int] = set()


@functools.cache
def get_foreign_work() -> Native:
    """Return the operand of every executable whose foreign nodes may use any raw address."""
    return Native(None, 0)


def index_allocation(block: Block) -> None:
    """Make `block` known to `find_allocation`, without retaining it."""
    if block.owns_memory and block.nbytes and block.handle not in _entries:
        entry = block.handle, block.handle + block.nbytes, weakref.ref(block)
        with _lock:
            _remove_freed_entries()
            _index.add(entry[0], entry[1], entry)
            _entries[block.handle] = entry


def publish_address(block: Block) -> None:
    """Record that user code or another library has the address of `block`."""
    index_allocation(block)
    if block.owns_memory and block.nbytes:
        published_addresses.add(block.handle)


def unindex_allocation(block: Block) -> None:
    """Remove `block` from the index. Call it before the free, after which CUDA reuses addresses."""
    if (entry := _entries.pop(block.handle, None)) is not None:
        published_addresses.discard(block.handle)
        _freed_entries.append(entry)


def _remove_freed_entries() -> None:
    while _freed_entries:
        entry = _freed_entries.popleft()
        _index.discard(entry[0], entry[1], entry)


def _find_entry(address: int) -> _Entry | None:
    if not _entries:
        return None
    with _lock:
        _remove_freed_entries()
        entries = _index.overlapping(address, address + 1)
    return next((entry for entry in entries if _entries.get(entry[0]) is entry), None)


def find_allocation(address: int) -> Block | None:
    """Return the indexed allocation that contains `address`, unless it has been released."""
    entry = _find_entry(address)
    block = None if entry is None else entry[2]()
    # The release queue resurrects an allocation, and frees it whoever refers to it afterwards.
    return None if block is None or gc.is_finalized(block) else block


def find_next_allocation(address: int) -> int:
    """Return the lowest start of an indexed allocation above `address`, or else `MAX_ADDRESS`."""
    with _lock:
        return _index.find_next_start(address, MAX_ADDRESS)


def resolve_pointer(address: int) -> Block | None:
    """Return the allocation that a pointer is in, or is one past the end of.

    Raises:
        ClosedError: That allocation has been released, and is about to be freed.
    """
    block = find_allocation(address) or find_allocation(address - 1)
    if block is None and _find_entry(address) is not None:
        raise ClosedError(f"Cannot use address {address:#x}: its memory has been closed.")
    return block
