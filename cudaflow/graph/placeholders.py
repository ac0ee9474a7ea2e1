"""Disabling memcpy and memset nodes, by redirecting them to scratch memory.

cudaGraphNodeSetEnabled on a memset node loses the order between its neighbours, and in some
topologies the launch faults or hangs (H100, CUDA 13.0). A node that still runs keeps the order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from ..errors import InvalidValueError, NotSupportedError
from ..operations.transfer import Copy, Fill
from ..ownership import Holder, make_room
from ..resources.blocks import (
    ANY_DIRECTION,
    Block,
    DeviceBlock,
    ManagedBlock,
    PageableBlock,
    PinnedBlock,
    pointer_attributes,
)
from ..runtime import Harmless, call, rt
from .native_transfer import NativeCopy, NativeFill, NativeTransfer
from .tree import Slot

type Transfer = Copy | Fill | NativeTransfer

# The widest element of a memset.
_SCRATCH_BYTES = 4


class _UnpooledAllocation(Block):
    """Memory from cudaMalloc, to which a copy into a framework's array can be redirected."""

    __slots__ = ()

    space = "device"

    @classmethod
    def allocate(cls, nbytes: int, device: int) -> Block:
        make_room()
        with Harmless(device):
            address = call("allocate", "scratch memory", rt.cudaMalloc, nbytes)
        return cls(int(address), nbytes, device)

    @property
    def stalling_bytes(self) -> int:
        return 4096

    def destroy(self) -> None:
        call("free", self, rt.cudaFree, self.handle)


_ALLOCATORS: dict[str, Callable[[int, int], Block]] = {
    "pooled": lambda nbytes, device: DeviceBlock.allocate(nbytes, device, None),
    "device": _UnpooledAllocation.allocate,
    "pinned": lambda nbytes, device: PinnedBlock.allocate(
        nbytes, device, rt.cudaHostAllocPortable | rt.cudaHostAllocMapped
    ),
    "managed": lambda nbytes, device: ManagedBlock.allocate(nbytes, device, rt.cudaMemAttachGlobal),
    "pageable": lambda nbytes, device: PageableBlock(np.zeros(nbytes, "u1"), device),
}


class Placeholders:
    """The scratch memory of one executable: an allocation for each memory type and device.

    An update cannot change the memory type of a node's destination. The executable retains the
    allocations, so disabling a node again allocates nothing, and enabling one frees nothing.
    """

    def __init__(self) -> None:
        self._allocations: dict[tuple[str, int], Block] = {}

    def reserve_scratch(self, executable: Holder, transfer: Transfer) -> None:
        """Allocate for `transfer` now, so that `set_placeholder` does not run out of memory."""
        self._get_address(executable, _list_memory_types(transfer, executable.device)[0])

    def set_placeholder(self, executable: Holder, slot: Slot, transfer: Transfer) -> None:
        """Make the executable's node run a minimal `transfer` that writes only scratch memory."""
        for memory_type in _list_memory_types(transfer, executable.device):
            address = self._get_address(executable, memory_type)
            with contextlib.suppress(InvalidValueError):
                _to_native(transfer).make_placeholder(address).set_in(
                    executable.handle, slot.handle
                )
                return
        raise NotSupportedError(
            f"Cannot disable {slot}: CUDA does not allow scratch memory as its destination."
        )

    def _get_address(self, executable: Holder, memory_type: tuple[str, int]) -> int:
        if memory_type not in self._allocations:
            allocator, device = memory_type
            allocation = _ALLOCATORS[allocator](_SCRATCH_BYTES, device)
            executable.hold([allocation])
            self._allocations[memory_type] = allocation
        return int(self._allocations[memory_type].handle)

    def clear(self) -> None:
        self._allocations.clear()


def _list_memory_types(transfer: Transfer, default_device: int) -> list[tuple[str, int]]:
    """List the allocators and devices that the destination may be from, most likely first."""
    if isinstance(transfer, Copy | Fill):
        allocation = transfer.dst.block
        space, device = "pooled" if allocation.pooled else allocation.space, allocation.device
    else:
        attributes = pointer_attributes(transfer.dst)
        space = attributes.space
        device = default_device if attributes.device is None else attributes.device
    # The runtime API cannot query whether foreign device memory is from a pool.
    return [(space, device), ("pooled", device)] if space == "device" else [(space, device)]


def _to_native(transfer: Transfer) -> NativeTransfer:
    if isinstance(transfer, Copy):
        dst, src = transfer.dst, transfer.src
        return NativeCopy(dst.handle, src.handle, dst.nbytes, ANY_DIRECTION)
    if isinstance(transfer, Fill):
        dst, element = transfer.dst, transfer.element
        value = int.from_bytes(element, "little")
        return NativeFill(dst.handle, value, len(element), dst.nbytes // len(element))
    return transfer
