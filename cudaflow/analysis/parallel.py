"""From serial code to a graph with only the edges that its data needs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..graph.conflicts import conflicts
from ..graph.edges import PLAIN, EdgeData
from ..graph.graph import Graph
from ..graph.order import Ancestry, check_size, essential, in_order
from ..graph.pairing import Outline, outline
from ..graph.structure import state_of
from ..graph.tree import Slot
from ..operations.footprint import Footprint, Span
from ..operations.kernel import BoundKernel
from ..operations.operation import Operation
from ..operations.transfer import Copy
from ..resources.device import attribute
from .copying import check_copyable, copy_graph
from .effects import Effects

# What nodes take turns at although their data does not need it, as bytes that no memory has.
_DEVICE, _UPLOAD, _DOWNLOAD, _POOL = (
    Span(-(i << 65), 1 - (i << 65), True, None) for i in range(1, 5)
)
_LANES = {"host_to_device": _UPLOAD, "device_to_host": _DOWNLOAD}
# A transfer this long has the bus to itself, and side by side each would only finish later.
_LONG_TRANSFER = 256 << 10
# Work on more than this part of the L2 cache is quicker alone, where its data stays cached.
_CACHE_SHARE = 1 / 12


def parallelize(graph: Graph) -> Graph:
    """A new graph with the same results, in which nodes wait only for what they must.

    A node that cudaflow cannot see through keeps its place among all the others, and work that
    fills the device stays in line. `graph` is neither run nor changed.
    """
    check_size(len(state_of(graph).slots))
    with graph._locked() as state:
        was = outline(state)
        check_copyable(state, "parallelize")
        prints = Effects(state).of
        for nested in state.walk():
            for slot in nested.slots.values():
                if turns := tuple(_turns(slot, nested.operations.get(slot), prints[slot])):
                    prints[slot] = prints[slot]._replace(spans=(*prints[slot].spans, *turns))
        copy = copy_graph(graph, was, _plan(was, prints))
    copy._open().tree.is_parallelized = True
    return copy


def _turns(slot: Slot, operation: Operation | None, found: Footprint) -> Iterator[Span]:
    if slot.kind in ("alloc", "free"):
        yield _POOL  # So that the peak of memory is as it was.
    if operation is None or not found.spans:
        return
    device, nbytes = operation.device, sum(span.end - span.start for span in found.spans)
    is_big = nbytes > _CACHE_SHARE * attribute(device, "L2CacheSize")
    if isinstance(operation, BoundKernel):
        shape, processors = operation.geometry, attribute(device, "MultiProcessorCount")
        blocks = math.prod(shape.grid)
        if blocks >= processors and (
            is_big or blocks > operation.function.resident_blocks(shape.block, shape.shared_bytes)
        ):
            yield _DEVICE
    elif isinstance(operation, Copy) and (lane := _LANES.get(operation.params.direction)):
        if operation.dst.nbytes >= _LONG_TRANSFER:
            yield lane
    elif is_big:
        yield _DEVICE


def _plan(root: Outline, prints: dict[Slot, Footprint]) -> Outline:
    levels = [(root, plan := Outline())]
    for was, new in levels:
        for slot, nested in was.inner.items():
            new.inner[slot] = [Outline() for _ in nested]
            levels += zip(nested, new.inner[slot], strict=True)
    for was, new in reversed(levels):  # Inside out: a node does all that those in it do.
        for slot, nested in was.inner.items():
            parts = [prints[slot], *(prints[s] for level in nested for s in level.dependencies)]
            spans = {span[:3]: span for part in parts for span in part.spans}
            opacity = next(filter(None, (part.opacity for part in parts)), None)
            prints[slot] = Footprint(tuple(spans.values()), opacity)
        new.dependencies.update(_needed_edges(was, prints))
    return plan


def _needed_edges(
    level: Outline, prints: dict[Slot, Footprint]
) -> Iterator[tuple[Slot, list[tuple[Slot, EdgeData]]]]:
    slots = in_order(level)
    index = {slot: i for i, slot in enumerate(slots)}
    candidates = conflicts(prints[slot].spans for slot in slots)
    before = [[index[source] for source, _ in level.dependencies[slot]] for slot in slots]
    _keep_opaque_in_place(candidates, before, [bool(prints[slot].opacity) for slot in slots])
    sets = Ancestry(candidates)
    for node, slot in enumerate(slots):
        programmatic = {a: data for a, data in level.dependencies[slot] if data.type != "default"}
        needed, ancestors = essential(candidates[node], sets.through)
        sets.settle(node, ancestors)
        yield slot, [(slots[other], programmatic.get(slots[other], PLAIN)) for other in needed]


def _keep_opaque_in_place(
    candidates: list[set[int]], before: list[list[int]], opaque: list[bool]
) -> None:
    """Order each opaque node with all that it was ordered with, and with nothing else."""
    last_use = {other: node for node, sources in enumerate(before) for other in sources}
    nearest: list[frozenset[int]] = []
    # For each node: it, and those before it that it does not come after in the new graph.
    loose: dict[int, set[int]] = {}
    for node, sources in enumerate(before if any(opaque) else ()):
        groups = [frozenset((other,)) if opaque[other] else nearest[other] for other in sources]
        nearest.append(groups[0] if len(groups) == 1 else frozenset().union(*groups))
        candidates[node] |= nearest[node]
        parts = [loose.pop(o) if last_use[o] == node else loose[o].copy() for o in sources]
        own = max(parts, key=len, default=set())
        own.update(*(part for part in parts if part is not own))
        if opaque[node]:
            candidates[node] |= own
        own -= candidates[node]
        own.add(node)
        if node in last_use:
            loose[node] = own
