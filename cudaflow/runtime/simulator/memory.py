"""Allocating, copying, filling and advising."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import numpy as np

from ..bindings import rt
from . import scheduler, space, work
from .api import api, expect, this_thread
from .devices import COUNT, MEMORY_BYTES
from .space import DEVICE, MANAGED, PINNED, Allocation
from .streams import Stream, unsafe

_STAGED_BYTES = 64 << 10
_HOST, _NOWHERE = -1, -2
# The columns of a managed page's advice. From the last there is one for the host and each device.
_READ_MOSTLY, _PREFERRED, _PREFETCHED, _ACCESSED = range(4)


def _allocate(nbytes: int, kind: int, pooled: bool = False) -> int:
    unsafe()
    allocation = Allocation(nbytes, kind, pooled=pooled)
    allocation.map()
    return allocation.address


api(1, name="cudaMalloc")(lambda nbytes: _allocate(nbytes, DEVICE))
api(1, name="cudaHostAlloc")(lambda nbytes, flags: _allocate(nbytes, PINNED))
api(1, name="cudaMallocManaged")(lambda nbytes, flags: _allocate(nbytes, MANAGED))
api(1, name="cudaDeviceGetMemPool")(lambda device: rt.cudaMemPool_t(device + 1))
api(name="cudaMemPoolSetAccess")(lambda pool, access, count: None)
api(name="cudaDeviceGraphMemTrim")(lambda device: None)


@api(1)
def cudaMallocAsync(nbytes: int, on: Any) -> int:
    expect(Stream.uncaptured(on).device == this_thread.device, 400)
    return _allocate(nbytes, DEVICE, pooled=True)


def _whole(address: int) -> Allocation:
    unsafe()
    allocation = space.known(address)
    expect(allocation.address == address and allocation.mapped)
    return allocation


@api(name="cudaFreeHost")
@api()
def cudaFree(address: int) -> None:
    allocation = _whole(address)
    if not allocation.pooled:
        scheduler.finish_everything()
    allocation.free()


@api()
def cudaFreeAsync(address: int, on: Any) -> None:
    Stream.uncaptured(on).submit(work.Work(work.FREE, _whole(address).free))


@api(2)
def cudaMemGetInfo() -> tuple[int, int]:
    return MEMORY_BYTES - space.used[True, this_thread.device], MEMORY_BYTES


@api(1)
def cudaHostGetDevicePointer(address: int, flags: int) -> int:
    expect(space.known(address).kind == PINNED)
    return address


@api(1)
def cudaPointerGetAttributes(address: int) -> Any:
    facts, allocation = rt.cudaPointerAttributes(), space.find(address)
    facts.device, facts.hostPointer = _NOWHERE, address
    if allocation:
        facts.type, facts.device = rt.cudaMemoryType(allocation.kind), allocation.device
        facts.devicePointer, facts.hostPointer = address, address * (allocation.kind != DEVICE)
    return facts


@api()
def cudaMemcpyAsync(dst: int, src: int, nbytes: int, direction: Any, on: Any) -> None:
    stream, copy = Stream.named(on), work.copy(dst, src, nbytes, direction)
    to, of = (end.kind if end else None for end in copy.subject)
    if not stream.capture and of is None and to in (DEVICE, MANAGED) and nbytes <= _STAGED_BYTES:
        staged = ctypes.create_string_buffer(ctypes.string_at(src, nbytes))
        stream.submit(work.copy(dst, ctypes.addressof(staged), nbytes, direction, staged))
    else:
        stream.submit(copy)
        if not stream.capture and (None in (to, of) or to == of == PINNED):
            scheduler.finish(stream.last)


@api()
def cudaMemcpyPeerAsync(dst: int, to: int, src: int, of: int, nbytes: int, on: Any) -> None:
    expect((space.known(dst).device, space.known(src).device) == (to, of))
    Stream.uncaptured(on).submit(work.copy(dst, src, nbytes, rt.cudaMemcpyKind.cudaMemcpyDefault))


@api()
def cudaMemsetAsync(dst: int, value: int, nbytes: int, on: Any) -> None:
    Stream.named(on).submit(work.fill(work.fill_params(dst, value & 0xFF, 1, nbytes)))


def _pages(address: int, nbytes: int) -> Any:
    allocation = space.known(address, nbytes)
    expect(allocation.kind == MANAGED)
    ends = allocation.address, address, address + nbytes - 1, allocation.address + allocation.nbytes
    origin, first, last, limit = (end // mmap.PAGESIZE for end in ends)
    if allocation.advice is None:
        allocation.advice = np.full((limit - origin + 1, _ACCESSED + 1 + COUNT), _NOWHERE, "i1")
    return allocation.advice[first - origin : last - origin + 1]


def _place(location: Any) -> int:
    kind = int(location.type)
    expect(kind != 3 or location.id == 0)  # The host has one NUMA node.
    return int(location.id) if kind == 1 else _HOST


@api()
def cudaMemAdvise(address: int, nbytes: int, advice: Any, location: Any) -> None:
    unsafe()
    (which, unset), place = divmod(int(advice) - 1, 2), _place(location)
    expect(which != 2 or int(location.type) <= 2)
    column = (_READ_MOSTLY, _PREFERRED, _ACCESSED + 1 + place)[which]
    _pages(address, nbytes)[:, column] = _NOWHERE if unset else place if which else 1


@api()
def cudaMemPrefetchAsync(address: int, nbytes: int, location: Any, flags: int, on: Any) -> None:
    Stream.uncaptured(on)
    _pages(address, nbytes)[:, _PREFETCHED] = _place(location)


@api(1)
def cudaMemRangeGetAttribute(size: int, which: Any, address: int, nbytes: int) -> Any:
    pages = _pages(address, nbytes)
    common = np.where((pages == pages[0]).all(axis=0), pages[0], _NOWHERE).tolist()
    return {
        "ReadMostly": int(common[_READ_MOSTLY] == 1),
        "PreferredLocation": common[_PREFERRED],
        "LastPrefetchLocation": common[_PREFETCHED],
        "AccessedBy": sorted(common[_ACCESSED:], reverse=True)[: size // 4],
    }[which.name.removeprefix("cudaMemRangeAttribute")]
