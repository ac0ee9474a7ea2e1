"""Finding races without running the graph."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, cast, overload

import attrs

from ..graph.conflicts import find_racing_pairs
from ..graph.graph import Graph
from ..graph.nodes import Node
from ..graph.order import Flat, check_size
from ..graph.pairing import outline
from ..graph.structure import state_of
from ..graph.tree import Slot
from ..operations.footprint import Footprint, Span
from ..ranges import RangeIndex
from ..values import LARGEST_SIZE, integer
from .effects import Effects

_SHOWN = 20


@attrs.frozen(repr=False)
class Race:
    """Two nodes whose order is not fixed, though it matters.

    For the kind "lifetime", `first` is an allocation or a free node, and `second` uses its memory
    outside its life. `memory` describes what they share, which is `nbytes` long.
    """

    kind: Literal["write-write", "read-write", "lifetime"]
    first: Node
    second: Node
    memory: str
    nbytes: int

    def __repr__(self) -> str:
        a, b = (_name(node) for node in (self.first, self.second))
        return f"{self.kind} race between {a} and {b}, on {self.nbytes:,} bytes of {self.memory}"


@attrs.frozen(repr=False)
class Unjudged:
    """A node that may touch more than cudaflow can see."""

    node: Node
    reason: str

    def __repr__(self) -> str:
        return f"{_name(self.node)} was not judged in full: {self.reason}"


def _name(node: Node) -> str:
    return repr(node) if node.label is None else str(node._slot)


@attrs.frozen(repr=False)
class RaceReport(Sequence[Race]):
    """The races that were found, as a sequence. It is false if there are none."""

    races: tuple[Race, ...]
    unjudged: tuple[Unjudged, ...]
    truncated: bool

    def __len__(self) -> int:
        return len(self.races)

    @overload
    def __getitem__(self, index: int) -> Race: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Race]: ...
    def __getitem__(self, index: int | slice) -> Race | Sequence[Race]:
        return self.races[index]

    def __repr__(self) -> str:
        count = f"{'more than ' * self.truncated}{len(self)} race{'s' * (len(self) != 1)}"
        entries = (*self.races, *self.unjudged)
        more = [f"and {len(entries) - _SHOWN} more"] * (len(entries) > _SHOWN)
        lines = [f"{count}, {len(self.unjudged)} unjudged", *map(repr, entries[:_SHOWN]), *more]
        return "\n  ".join(lines)


def find_races(graph: Graph, *, limit: int = 1000) -> RaceReport:
    """Each pair of unordered nodes that touch the same bytes, one of them writing, up to `limit`.

    It also finds the uses of a graph's allocation outside its life. It looks inside children and
    bodies, and never runs the graph.
    """
    limit = integer(limit, "limit", 0, LARGEST_SIZE - 1)
    check_size(len(state_of(graph).slots))
    with graph._locked() as state:
        flat = Flat(outline(state))
        effects = Effects(state).of
        prints = [Footprint() if slot is None else effects[slot] for slot in flat.slots]

        def node(index: int) -> Node:
            return graph._locate(cast(Slot, flat.slots[index]))

        found = itertools.chain(_outside_life(flat, prints), _unordered(flat, prints, limit))
        races = [
            Race(kind, node(first), node(second), str(span.subject), span.end - span.start)
            for kind, first, second, span in itertools.islice(found, limit + 1)
        ]
        unjudged = tuple(Unjudged(node(i), p.opacity) for i, p in enumerate(prints) if p.opacity)
    return RaceReport(tuple(races[:limit]), unjudged, len(races) > limit)


_Found = tuple[Literal["write-write", "read-write", "lifetime"], int, int, Span]


def _is_memory_node(slot: Slot | None) -> bool:
    return slot is not None and slot.kind in ("alloc", "free")


def _unordered(flat: Flat, prints: list[Footprint], limit: int) -> Iterator[_Found]:
    spans = [() if _is_memory_node(s) else p.spans for s, p in zip(flat.slots, prints, strict=True)]
    for first, second in find_racing_pairs(flat, spans, limit):
        clashes = [(a, b) for a in spans[first] for b in spans[second] if a.conflicts(b)]
        a, b = max(clashes, key=lambda pair: pair[0].writes and pair[1].writes)
        shared = b._replace(start=max(a.start, b.start), end=min(a.end, b.end))
        yield "write-write" if a.writes and b.writes else "read-write", first, second, shared


def _outside_life(flat: Flat, prints: list[Footprint]) -> Iterator[_Found]:
    allocations, frees, newest = RangeIndex[int](), {}, {}
    for i, slot in enumerate(flat.slots):
        for span in prints[i].spans if _is_memory_node(slot) else ():
            if cast(Slot, slot).kind == "alloc":
                allocations.add(span.start, span.end, i)
                newest[span.start] = i
            elif span.start in newest:
                frees[newest[span.start]] = i
    uses = []
    for user, found in enumerate(prints if newest else ()):
        raw = (Span(word, word + 1, True, "a graph's allocation") for word in found.words)
        for span in () if _is_memory_node(flat.slots[user]) else (*found.spans, *raw):
            # CUDA gives a freed allocation's address to later ones: the latest before it counts.
            if owners := sorted(allocations.overlapping(span.start, span.end)):
                alloc = max((owner for owner in owners if owner < user), default=owners[0])
                uses.append(((alloc, user), alloc, user, span))
                if alloc in frees:
                    uses.append(((user, frees[alloc]), frees[alloc], user, span))
    broken = set(flat.unordered(pair for pair, *_ in uses))
    for pair, limit, user, span in uses:
        if pair in broken:
            broken.remove(pair)
            yield "lifetime", limit, user, span
