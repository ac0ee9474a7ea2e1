"""Allocations that store the addresses of other allocations, and therefore retain them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from ..elements import DType
from ..locks import Lock
from ..ranges import RangeIndex
from .addresses import (
    MAX_ADDRESS,
    find_allocation,
    find_next_allocation,
    published_addresses,
)
from .blocks import Block, Region
from .exports import numpy_view
from .foreign import ForeignBlock

# Words that are scanned at a time, which bounds the temporary arrays.
_CHUNK_LENGTH = 1 << 16
# A copy from pinned memory must stay asynchronous, so a larger source is taken for plain data.
_MAX_PINNED_TABLE_BYTES = 256 << 10

_lock = Lock(reentrant=True)


@attrs.frozen
class Pointer:
    """One or more addresses in `target`, which are stored between `start` and `end`."""

    start: int
    end: int
    target: Block
    # Whether a graph's node stores them, at each replay.
    is_recorded: bool = False


@functools.lru_cache(256)
def _get_word_alignment(dtype: DType) -> int:
    """Return the alignment of the 64-bit integers in an array of `dtype`, or 0 if it has none."""
    base = dtype.base
    if not base.fields:
        return math.gcd(8, base.itemsize) if base.kind in "iuV" and base.itemsize >= 8 else 0
    alignments = [
        math.gcd(alignment, offset, base.itemsize)
        for field, offset, *_ in base.fields.values()
        if (alignment := _get_word_alignment(field))
    ]
    return min(alignments, default=0)


def _scan_words(words: NDArray[np.uint64], dst_address: int) -> Iterator[Pointer]:
    if words.max() < (lowest_address := find_next_allocation(0)):
        return
    indices = np.flatnonzero((words >= lowest_address) & (words < MAX_ADDRESS))
    indices = indices[words[indices].argsort()]
    addresses = words[indices].view("i8")
    # One lookup for each allocation, and one for each gap between them.
    first = 0
    while first < len(addresses):
        target = find_allocation(address := int(addresses[first]))
        limit = target.handle + target.nbytes if target else find_next_allocation(address)
        last = int(addresses.searchsorted(limit))
        if target is not None:
            offsets = 8 * indices[first:last]
            start, end = dst_address + int(offsets.min()), dst_address + int(offsets.max()) + 8
            yield Pointer(start, end, target)
        first = last


def scan_array(array: NDArray[Any], dst_address: int) -> list[Pointer]:
    """Find the pointers that a copy of a contiguous host array to `dst_address` stores."""
    if not published_addresses or not (alignment := _get_word_alignment(array.dtype)):
        return []
    data, pointers = array.reshape(-1).view("u1"), list[Pointer]()
    for shift in range(0, 8, alignment):
        for start in range(shift, len(data) - 7, 8 * _CHUNK_LENGTH):
            words = np.frombuffer(data, "u8", min(_CHUNK_LENGTH, (len(data) - start) // 8), start)
            pointers += _scan_words(words, dst_address + start)
    return pointers


def _can_read_on_host(region: Region) -> bool:
    block = region.block
    if isinstance(block, ForeignBlock) and not block.storage.covers(region.handle, region.nbytes):
        return False  # A tensor's storage has been resized.
    # The upload of a large pageable array blocks for longer than its scan does.
    return block.space == "pageable" or (
        block.space == "pinned" and region.nbytes <= _MAX_PINNED_TABLE_BYTES
    )


def find_copied_pointers(dst: Region, src: Region) -> list[Pointer]:
    """Find the pointers that a copy from `src` stores in `dst`."""
    if not src.nbytes or dst.block.space == "pageable":
        return []
    pointers = []
    if _get_word_alignment(src.dtype) and _can_read_on_host(src):
        pointers = scan_array(numpy_view(src), dst.handle)
    if src.block.pointers is not None:
        start, end, shift = src.handle, src.handle + src.nbytes, dst.handle - src.handle
        with _lock:
            stored = src.block.pointers.overlapping(start, end)
        pointers += [
            Pointer(
                max(pointer.start, start) + shift, min(pointer.end, end) + shift, pointer.target
            )
            for pointer in stored
        ]
    return pointers


def store_pointers(dst: Region, pointers: Sequence[Pointer], *, is_recorded: bool = False) -> None:
    """Have the allocation of `dst` retain the targets of `pointers`, which overwrite `dst`.

    A graph's node has not run yet, and may run at any later time. So recorded pointers replace
    only recorded ones, and the others only the others.
    """
    table, start, end = dst.block, dst.handle, dst.handle + dst.nbytes
    if not table.owns_memory or (table.pointers is None and not pointers):
        return
    new_pointers = {
        attrs.evolve(pointer, is_recorded=is_recorded)
        for pointer in pointers
        if pointer.target is not table
    }
    with _lock:
        index = table.pointers = table.pointers or RangeIndex[Pointer]()
        old_pointers = {
            pointer
            for pointer in index.overlapping(start, end)
            if pointer.is_recorded == is_recorded and start <= pointer.start and pointer.end <= end
        }
        for pointer in new_pointers - old_pointers:
            table.retain_pointee(pointer.target)
            index.add(pointer.start, pointer.end, pointer)
        for pointer in (overwritten := old_pointers - new_pointers):
            index.discard(pointer.start, pointer.end, pointer)
        table.release_pointees([pointer.target for pointer in overwritten])
