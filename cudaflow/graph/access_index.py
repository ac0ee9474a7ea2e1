"""The nodes of a graph or an executable, indexed by the memory that they access."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from ..operations.footprint import FOREIGN, Footprint, Span, footprint
from ..ranges import RangeIndex
from .native_transfer import read_transfer
from .order import Reachability
from .pairing import Outline
from .state import GraphState
from .tree import Slot


def get_node_footprint(state: GraphState, slot: Slot) -> Footprint:
    """Return what a node accesses itself. Allocating and freeing do not count as accesses."""
    if (operation := state.operations.get(slot)) is not None:
        return footprint(operation)
    if slot.kind in ("empty", "child", "alloc", "free"):
        return Footprint()
    if slot.kind == "conditional" and slot in state.extras:
        condition = state.extras[slot][0]
        opacity = "any kernel may have its raw handle" if condition._handle_was_read else None
        return Footprint((Span.of_condition(condition, False),), opacity)
    transfer = read_transfer(slot)
    return FOREIGN if transfer is None else Footprint(transfer.spans)


def strip_operands(accesses: Footprint) -> Footprint:
    """Return `accesses` without references to operands, so that it retains and compares none."""
    spans = tuple([Span(span.start, span.end, span.writes, None) for span in accesses.spans])
    return accesses._replace(spans=spans)


def list_accesses(accesses: Footprint) -> tuple[Span, ...]:
    """List the spans, and for each raw address a write of the byte that it points to."""
    raw_spans = (Span(word, word + 1, True, f"address {word:#x}") for word in accesses.words)
    return *accesses.spans, *raw_spans


class Uses:
    """Nodes by the memory that they access, for one topology. It retains no operand."""

    def __init__(self, topology: Outline, footprints: Mapping[Slot, Footprint]) -> None:
        self._topology = topology
        self.footprints: dict[Slot, Footprint] = {}
        self.readers, self.writers = RangeIndex[Slot](), RangeIndex[Slot]()
        self.raw_addresses, self.end_markers = RangeIndex[Slot](), RangeIndex[Slot]()
        self.by_reach: dict[str, dict[Slot, None]] = {"host": {}, "any": {}, "none": {}}
        for slot, accesses in footprints.items():
            self.note(slot, accesses)

    @functools.cached_property
    def reachability(self) -> Reachability:
        return Reachability(self._topology)

    def note(self, slot: Slot, accesses: Footprint) -> None:
        """Record what a node accesses from now on."""
        new = strip_operands(accesses)
        if (old := self.footprints.get(slot)) == new:
            return
        if old is not None:
            del self.by_reach[old.reach][slot]
            for index, start, end in self._entries(old):
                index.discard(start, end, slot)
        self.footprints[slot] = new
        self.by_reach[new.reach][slot] = None
        for index, start, end in self._entries(new):
            index.add(start, end, slot)

    def _entries(self, accesses: Footprint) -> Iterator[tuple[RangeIndex[Slot], int, int]]:
        for span in accesses.spans:
            yield self.writers if span.writes else self.readers, span.start, span.end
        yield from ((self.raw_addresses, word, word + 1) for word in accesses.words)
        yield from ((self.end_markers, end, end + 1) for end in accesses.ends)

    def find_conflicting_nodes(self, start: int, end: int, writes: bool) -> dict[Slot, None]:
        """Find the nodes that conflict with an access to the bytes from `start` to `end`."""
        slots = self.writers.overlapping(start, end) | self.raw_addresses.overlapping(start, end)
        return slots | self.readers.overlapping(start, end) if writes else slots
