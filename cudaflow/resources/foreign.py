"""Other libraries' memory, as operands."""

from __future__ import annotations

from ..elements import array_size
from ..interop.arrays import Storage
from ..interop.frameworks import FRAMEWORKS, describe_array
from ..ownership import UNKNOWN_PEER, Kept, Lane, Peers, linger, lingering, wait_for_room
from .addresses import find_allocation
from .blocks import Block, Region, pointer_attributes


class ForeignBlock(Block):
    """Another library's allocation, which it keeps alive."""

    __slots__ = ("_is_exported_view", "space", "storage")

    holds_python = True

    def __init__(self, storage: Storage, address: int, device: int) -> None:
        super().__init__(storage.address, storage.nbytes, device)
        self.storage, self.guarded = storage, True
        self.space = "device" if storage.on_device else "pinned"
        if address:
            found = pointer_attributes(address)
            self.space, self.device = found.space, device if found.device is None else found.device
        if storage.on_device and self.space == "pageable":
            raise ValueError(
                f"the array claims to be on a GPU, but CUDA does not know {address:#x}"
            )
        allocation = find_allocation(address)
        self._is_exported_view = allocation is not None and allocation.exposed
        if allocation is not None:
            self.retain_pointee(allocation)

    @property
    def borrowed_bytes(self) -> int:
        return self.nbytes if self.storage.is_orphan() else 0

    def before_use(self, lane: Lane, peers: Peers) -> None:
        self.storage.prepare(lane.place[0])
        self.add_peers(lane, peers)
        if not self._is_exported_view and self.nbytes and self.storage.needs_host_wait():
            peers.add(UNKNOWN_PEER)

    def add_peers(self, lane: Lane, peers: Peers) -> None:
        if self.space != "pageable":
            device = self.device if self.space == "device" else lane.device
            peers.add((self.storage.current_stream, device))


def foreign_region(value: object, device: int) -> Region:
    owner, storage, address, shape, dtype, readonly = describe_array(value)
    nbytes = array_size(shape, dtype)
    # A loop that passes the same arrays again and again then needs one block for each.
    block = lingering.get(id(owner))
    if not (isinstance(block, ForeignBlock) and block.storage.covers(address, nbytes)):
        whole = storage(owner)
        if nbytes and not (address and whole.covers(address, nbytes)):
            raise ValueError("the array has no memory behind it, or too little")
        wait_for_room(whole.nbytes)
        block = linger(id(owner), ForeignBlock(whole, address if nbytes else 0, device))
    return Region(block, address, nbytes, shape, dtype, readonly)


class Unseen(Kept):
    """Stands for the operands of other libraries' nodes, so that replays are ordered with those."""

    __slots__ = ()

    def before_use(self, lane: Lane, peers: Peers) -> None:
        peers.update((framework.current_stream, lane.device) for framework in FRAMEWORKS)
