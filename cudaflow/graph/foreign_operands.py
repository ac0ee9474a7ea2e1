"""Our allocations that another library's nodes use by their raw addresses."""

from __future__ import annotations

from collections.abc import Iterable

from ..resources.addresses import find_allocation, published_addresses
from .native_transfer import read_transfer
from .state import GraphState
from .tree import Slot


def retain_foreign_operands(state: GraphState, slots: Iterable[Slot]) -> None:
    """Have `state` retain both ends of the foreign copies and fills among `slots`."""
    if not published_addresses:
        return
    transfers = (read_transfer(slot) for slot in slots if slot not in state.operations)
    spans = (span for transfer in transfers if transfer for span in transfer.spans)
    allocations = {find_allocation(span.start) for span in spans}.difference(state.kept)
    state.keep(list(filter(None, allocations)))
