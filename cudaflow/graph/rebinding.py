"""Moving every use of one buffer in an executable to another buffer."""

from __future__ import annotations

from collections.abc import Mapping

from ..operations.footprint import FOREIGN, Span
from ..operations.operation import Operation
from ..resources.blocks import Region
from .access_index import Uses
from .pairing import mismatch
from .race_checks import check_indexed_nodes, check_pair
from .tree import Slot


def _check_seen(index: Uses, region: Region) -> None:
    # A raw address anywhere in the allocation may be indexed into the buffer.
    block = region.block
    suspects = [index.raw_addresses.overlapping(block.handle, block.handle + block.nbytes)]
    suspects += [index.by_reach["any"], index.by_reach["host"]][: 1 + (block.space != "device")]
    for slot in (slot for slots in suspects for slot in slots):
        raise mismatch(f"a node may use {region!r} unseen: {index.footprints[slot].opacity}", slot)


def plan_rebind(
    index: Uses, operations: Mapping[Slot, Operation], old: Region, new: Region
) -> dict[Slot, Operation]:
    """Return the new operation of each user of `old`. Raise unless all can change, and safely."""
    _check_seen(index, old)
    _check_seen(index, new)
    start, end, shift = old.handle, old.handle + old.nbytes, new.handle - old.handle
    users = index.find_conflicting_nodes(start, end, writes=True)
    users |= index.end_markers.overlapping(start, end + 1)
    if not users:
        raise ValueError(f"The executable does not use {old!r}")

    def is_moved(span: Span) -> bool:
        return start < span.end and span.start < end

    def move(operand: object) -> object:
        if not isinstance(operand, Region):
            return operand
        is_its_end = operand.handle in (start, end) and operand.block.handle == old.block.handle
        if not (is_moved(Span.of(operand, False)) or (is_its_end and not operand.nbytes)):
            return operand
        at = operand.handle + shift
        return Region(new.block, at, operand.nbytes, operand.shape, operand.dtype, new.readonly)

    changes = {}
    for slot in users:
        accesses = index.footprints[slot]
        if slot not in operations:
            raise mismatch(f"a node uses {old!r} by its raw address: {FOREIGN.opacity}", slot)
        if any(
            is_moved(span) and (span.start < start or span.end > end) for span in accesses.spans
        ):
            raise mismatch(f"a node uses more of that memory than {old!r}", slot)
        spans = (
            Span(span.start + shift, span.end + shift, span.writes, new) if is_moved(span) else span
            for span in accesses.spans
        )
        changes[slot] = accesses._replace(spans=tuple(spans))
    if aliasing_nodes := index.find_conflicting_nodes(start + shift, end + shift, writes=True):
        for slot in filter(aliasing_nodes.__contains__, changes):
            check_pair(index, changes, slot, slot, "executable")
        check_indexed_nodes(index, changes, "executable")
    return {slot: operations[slot].moved(move) for slot in users}
