"""Allocations, and the typed ranges of them that work refers to."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import attrs

from ..elements import DType, type_name
from ..errors import OutOfMemoryError
from ..interop.frameworks import FRAMEWORKS
from ..ownership import Lane, Native, Peer, Peers, Timeline, make_room, reclaim
from ..runtime import Harmless, OnDevice, call, failure, rt
from ..values import record
from .addresses import publish_address, unindex_allocation

if TYPE_CHECKING:
    from ..ranges import RangeIndex
    from .address_tables import Pointer

type Space = Literal["device", "pinned", "managed", "pageable"]
ANY_DIRECTION = rt.cudaMemcpyKind.cudaMemcpyDefault

_NO_CONSUMERS: Mapping[int, Peer] = {}
SPACES: dict[int, Space] = {0: "pageable", 1: "pinned", 2: "device", 3: "managed"}


@attrs.frozen
class PointerAttributes:
    """What CUDA knows about an address. A side that cannot reach it has None."""

    space: Space
    device: int | None
    device_address: int | None
    host_address: int | None


def pointer_attributes(address: int) -> PointerAttributes:
    found = call("look up address", hex(address), rt.cudaPointerGetAttributes, address)
    return PointerAttributes(
        SPACES[int(found.type)],
        found.device if found.device >= 0 else None,
        int(found.devicePointer) or None,
        int(found.hostPointer) or None,
    )


def _find_reachable[T](start: T, get_neighbors: Callable[[T], Iterable[T]]) -> list[T]:
    """Return `start` and everything that it leads to, through chains and cycles of any length."""
    reachable, visited = [start], {start}
    for item in reachable:
        for neighbor in tuple(get_neighbors(item)):
            if neighbor not in visited:
                visited.add(neighbor)
                reachable.append(neighbor)
    return reachable


class _Usage:
    """The uses of a block, which also count as uses of its pointees.

    It shares the block's dictionaries, because the collector clears weak references to a block
    whose work is still queued.
    """

    __slots__ = ("block", "holders", "referrers", "uses")

    def __init__(self, block: Block) -> None:
        self.block, self.uses, self.holders = weakref.ref(block), block.uses, block.holders
        self.referrers: set[_Usage] = set()


def _merge_uses(uses: dict[Timeline, int], other_uses: dict[Timeline, int]) -> None:
    for timeline, tick in other_uses.items():
        if tick > uses.get(timeline, 0):
            uses[timeline] = tick


class Block(Native):
    """An allocation. Its handle is its address, which is 0 if it is empty."""

    __slots__ = (
        "_pointees",
        "_usage",
        "address_was_read",
        "consumers",
        "exposed",
        "nbytes",
        "pointers",
    )

    space: Space
    # Whether it is from a memory pool, which limits how a copy node may be updated.
    pooled: ClassVar[bool] = False
    # Whether the memory is allocated for exactly as long as this object is in use.
    owns_memory: ClassVar[bool] = False

    def __init__(self, address: int, nbytes: int, device: int) -> None:
        super().__init__(address, device)
        self.nbytes = nbytes
        self.exposed = self.address_was_read = False
        # By the `id` of each live export to a library other than the frameworks: its peer.
        self.consumers: Mapping[int, Peer] = _NO_CONSUMERS
        # The addresses that were copied into it, by where they are stored.
        self.pointers: RangeIndex[Pointer] | None = None
        # The blocks that its work may access too, with reference counts: the targets of those
        # addresses, or the allocation that another library's array is a view of.
        self._pointees: dict[Block, int] | None = None
        self._usage: _Usage | None = None

    def _get_usage(self) -> _Usage:
        self._usage = self._usage or _Usage(self)
        return self._usage

    def retain_pointee(self, pointee: Block) -> None:
        """Keep `pointee` alive, and count the work on this block as work on it too."""
        pointees = self._pointees = self._pointees or {}
        pointees[pointee] = pointees.get(pointee, 0) + 1
        pointee._get_usage().referrers.add(self._get_usage())
        if pointee.guarded:
            self.guard()

    def release_pointees(self, pointees: Iterable[Block]) -> None:
        """Undo `retain_pointee` for each of `pointees`."""
        counts, unreferenced = self._pointees or {}, []
        for pointee in pointees:
            counts[pointee] -= 1
            if not counts[pointee]:
                del counts[pointee]
                unreferenced.append(pointee)
        self._unlink_pointees(unreferenced)

    def _unlink_pointees(self, pointees: Collection[Block]) -> None:
        """Stop counting later work on this block as work on `pointees`."""
        pending = self.pending() if pointees else {}
        for pointee in pointees:
            _merge_uses(pointee.uses, pending)
            pointee._get_usage().referrers.discard(self._get_usage())

    def _list_guarded_pointees(self) -> list[Block]:
        def filter_guarded(block: Block) -> list[Block]:
            return [pointee for pointee in tuple(block._pointees or ()) if pointee.guarded]

        return _find_reachable(self, filter_guarded)[1:]

    def pending(self) -> dict[Timeline, int]:
        ticks = super().pending()
        if self._usage is not None and self._usage.referrers:
            for usage in _find_reachable(self._usage, lambda usage: usage.referrers)[1:]:
                _merge_uses(ticks, Native.pending(cast(Native, usage)))
        return ticks

    @property
    def holds_others(self) -> bool:
        return bool(self._pointees)

    def shed(self) -> None:
        self._unlink_pointees(self._pointees or ())
        self._pointees = self.pointers = None

    def destroy(self) -> None:
        # The pointees stay until deallocation, which unlike `shed` does not recurse along a chain.
        if self._pointees:
            self._unlink_pointees(self._pointees)

    def _free(self, function: Callable[..., Any], *args: Any) -> None:
        Block.destroy(self)
        if self.handle:
            unindex_allocation(self)
            call("free", self, function, self.handle, *args)

    def guard(self) -> None:
        if self.guarded:
            return
        for usage in _find_reachable(self._get_usage(), lambda usage: usage.referrers):
            if (block := usage.block()) is not None:
                Native.guard(block)
        super().guard()

    def expose(self) -> None:
        publish_address(self)
        self.exposed = True
        self.guard()

    def before_use(self, lane: Lane, peers: Peers) -> None:
        self._wait_for_allocation(lane)
        self._add_frameworks(lane, peers)
        for pointee in self._list_guarded_pointees() if self._pointees else ():
            pointee._wait_for_allocation(lane)
            pointee._add_frameworks(lane, peers)

    def add_peers(self, lane: Lane, peers: Peers) -> None:
        self._add_frameworks(lane, peers)
        for pointee in self._list_guarded_pointees() if self._pointees else ():
            pointee._add_frameworks(lane, peers)

    def _wait_for_allocation(self, lane: Lane) -> None:
        """Order `lane` after the allocation, if that is stream-ordered."""

    def _add_frameworks(self, lane: Lane, peers: Peers) -> None:
        peers.update(self.consumers.values())
        if self.exposed:
            device = self.device if self.space == "device" else lane.device
            peers.update((framework.current_stream, device) for framework in FRAMEWORKS)

    def check_readable(self) -> None:
        """Refuse a read by the host, if that makes no sense for this block."""

    def __str__(self) -> str:
        return f"{self.nbytes:,} bytes of {self.space} memory"


@record
class Region:
    """A contiguous array inside a block. Unlike a `Memory`, it cannot be closed."""

    block: Block
    handle: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: DType
    readonly: bool = False
    # The kinds of kernel parameter that have accepted it, and need not check it again.
    fits: set[object] = attrs.field(factory=set, init=False)

    def check_device(self, device: int) -> None:
        """Refuse memory that work on `device` cannot reach."""
        if self.block.space == "device" and self.block.device != device:
            raise ValueError(
                f"{self!r} is on device {self.block.device}, but the work is for device {device}"
            )

    def __repr__(self) -> str:
        return f"{self.block.space} memory {type_name(self.dtype)}{list(self.shape)}"


@functools.cache
def service_stream(device: int) -> Any:
    """A stream for allocations and host copies, which nobody else's work holds up."""
    with OnDevice(device):
        return call("create", "a stream", rt.cudaStreamCreateWithPriority, 1, 0)


def copy_now(destination: int, source: int, nbytes: int, device: int, subject: object) -> None:
    """Copy to or from the host, and wait for that alone."""
    if nbytes:
        with Harmless(device):
            stream = service_stream(device)
            copy = rt.cudaMemcpyAsync
            try:
                call("copy", subject, copy, destination, source, nbytes, ANY_DIRECTION, stream)
            finally:  # Even after Ctrl-C: nothing else holds the two ends.
                call("copy", subject, rt.cudaStreamSynchronize, stream)


def _reclaim(space: Space, device: int) -> None:
    pool = device if space == "device" else None

    def is_alike(native: Native) -> bool:
        return isinstance(native, Block) and native.space == space and pool in (None, native.device)

    reclaim(is_alike, pool)


def _allocate(space: Space, device: int, function: Callable[..., Any], *args: Any) -> int:
    """Allocate `args[0]` bytes, and return their address."""
    if not args[0]:
        return 0
    result = function(*args)
    if result[0]:
        subject = f"{args[0]:,} bytes of {space} memory on device {device}"
        raise failure(result[0], function, "allocate", subject)
    return int(result[1])


def _retry_out_of_memory[T](space: Space, device: int, allocate: Callable[..., T], *args: Any) -> T:
    """Call `allocate`. When out of memory, release the garbage and call it once more."""
    with Harmless(device):
        try:
            return allocate(*args)
        except OutOfMemoryError:
            pass
        _reclaim(space, device)
        return allocate(*args)


class DeviceBlock(Block):
    """Device memory. It is all from the pool: freeing cudaMalloc's would stall on any GPU work."""

    __slots__ = ("_birth", "_home", "_ordered_timelines")

    space = "device"
    pooled = owns_memory = True

    @classmethod
    def allocate(cls, nbytes: int, device: int, lane: Lane | None) -> DeviceBlock:
        """Allocate in the order of `lane`, or now if that is None or capturing."""
        return _retry_out_of_memory("device", device, cls._allocate_once, nbytes, device, lane)

    @classmethod
    def _allocate_once(cls, nbytes: int, device: int, lane: Lane | None) -> DeviceBlock:
        if lane is not None and lane.capture() is None:
            # The lock excludes another thread's capture, which would record an allocation node.
            with (home := lane.timeline).lock:
                if lane.recorder is None:
                    block = cls._allocate_on(lane.handle, nbytes, device)
                    block._home, block.guarded = home, True
                    tick = home.fence(lane.handle) if lane.shared else home.clock
                    block._birth = block.uses[home] = tick
                    return block
        block = cls._allocate_on(stream := service_stream(device), nbytes, device)
        call("allocate", block, rt.cudaStreamSynchronize, stream)
        return block

    @classmethod
    def _allocate_on(cls, stream: Any, nbytes: int, device: int) -> DeviceBlock:
        return cls(_allocate("device", device, rt.cudaMallocAsync, nbytes, stream), nbytes, device)

    def __init__(self, address: int, nbytes: int, device: int) -> None:
        super().__init__(address, nbytes, device)
        self._home: Timeline | None = None
        self._birth = 0
        # The streams besides `_home` that already wait for the allocation.
        self._ordered_timelines: tuple[Timeline, ...] = ()

    def _wait_for_allocation(self, lane: Lane) -> None:
        # Until its own stream gets to the allocation, the bytes may still be an earlier block's.
        home = self._home
        if home is None or self._birth <= home.reached:
            self.guarded = self.exposed or bool(self._pointees)
        elif lane.timeline is not home and lane.timeline not in self._ordered_timelines:
            with home.lock:
                if (fence := home.fence_for(self._birth)) is not None:
                    call("order work on", self, rt.cudaStreamWaitEvent, lane.handle, fence, 0)
                self._ordered_timelines += (lane.timeline,)

    def can_go_in_order(self) -> bool:
        return bool(self.handle) and self.pending().keys() == {self._home}

    def destroy_in_order(self) -> bool:
        if (home := self._home) is None or not self.can_go_in_order():
            return False
        return bool(home.unless_locked(self._free_on, home))

    def _free_on(self, home: Timeline) -> bool:
        if home.stream is None:
            return False
        self._free(rt.cudaFreeAsync, home.stream)
        home.owes_trim = True
        return True

    def destroy(self) -> None:
        self._free(rt.cudaFree)


class _StallingBlock(Block):
    """A block that CUDA frees only after all work on the device."""

    __slots__ = ()

    owns_memory = True
    _ALLOCATE: ClassVar[str]
    _FREE: ClassVar[str]

    @classmethod
    def allocate(cls, nbytes: int, device: int, flags: int) -> Block:
        make_room()
        args = cls.space, device, getattr(rt, cls._ALLOCATE), nbytes, flags
        return cls(_retry_out_of_memory(cls.space, device, _allocate, *args), nbytes, device)

    @property
    def stalling_bytes(self) -> int:
        return max(self.nbytes, 4096) if self.nbytes else 0

    def destroy(self) -> None:
        self._free(getattr(rt, self._FREE))


class PinnedBlock(_StallingBlock):
    __slots__ = ()
    space = "pinned"
    _ALLOCATE, _FREE = "cudaHostAlloc", "cudaFreeHost"


class ManagedBlock(_StallingBlock):
    __slots__ = ()
    space = "managed"
    _ALLOCATE, _FREE = "cudaMallocManaged", "cudaFree"


class PageableBlock(Block):
    """The memory of a NumPy array, which it keeps alive."""

    __slots__ = ("_array",)

    space = "pageable"
    holds_python = True

    def __init__(self, array: Any, device: int) -> None:
        super().__init__(array.ctypes.data, array.nbytes, device)
        self._array, self.guarded = array, True
