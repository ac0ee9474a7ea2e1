"""The footprint of every kind of node."""

from __future__ import annotations

from ..graph.access_index import get_node_footprint
from ..graph.describe import allocated_address, native_params
from ..graph.state import GraphState
from ..graph.tree import Slot
from ..operations.footprint import FOREIGN, Footprint, Span


class Effects:
    """What each node of a graph and of those nested in it does itself. Hold the graph's lock."""

    def __init__(self, root: GraphState) -> None:
        slots = [(state, slot) for state in root.walk() for slot in state.slots.values()]
        self._sizes: dict[int, int] = {}
        self.of: dict[Slot, Footprint] = {slot: self._find(state, slot) for state, slot in slots}

    def _find(self, state: GraphState, slot: Slot) -> Footprint:
        if slot.kind in ("alloc", "free"):
            start = allocated_address(slot)
            if slot.kind == "alloc":
                self._sizes[start] = native_params(slot, "MemAllocNode").bytesize
            if not (size := self._sizes.get(start)):
                return FOREIGN
            return Footprint((Span(start, start + size, True, "a graph's allocation"),))
        return get_node_footprint(state, slot)
