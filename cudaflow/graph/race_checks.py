"""Rejecting the updates that would add a race to a graph or an executable."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from ..operations.footprint import Footprint, Span, footprint, is_scalar_change
from ..operations.operation import Operation
from .access_index import Uses, get_node_footprint, list_accesses, strip_operands
from .conflicts import find_racing_pairs
from .order import Flat
from .pairing import Outline, mismatch, outline
from .state import GraphBlock, GraphState
from .tree import Slot

type Footprints = Mapping[Slot, Footprint]

_REACH_RANKS = {"none": 0, "host": 1, "any": 2}


def _list_conflicts(first: Footprint, second: Footprint) -> dict[tuple[int, int], Span]:
    """Map the indices of each two conflicting accesses to the bytes that they share."""
    pairs = itertools.product(enumerate(list_accesses(first)), enumerate(list_accesses(second)))
    return {
        (i, j): a._replace(start=max(a.start, b.start), end=min(a.end, b.end))
        for (i, a), (j, b) in pairs
        if a.conflicts(b) and not (first is second and i == j)
    }


def check_pair(index: Uses, changes: Footprints, slot: Slot, other: Slot, subject: str) -> None:
    """Raise if `changes` adds a conflict between `slot`, which it changes, and `other`.

    A conflict is not new if the same two operands conflicted before, or if the nodes already
    conflicted on those bytes.
    """
    old_conflicts = _list_conflicts(index.footprints[slot], index.footprints[other])
    new_conflicts = _list_conflicts(changes[slot], changes.get(other, index.footprints[other]))
    for operands, span in new_conflicts.items():
        if operands not in old_conflicts and not any(
            old.start <= span.start and span.end <= old.end for old in old_conflicts.values()
        ):
            name = "itself" if other is slot else other
            raise mismatch(f"a node would race with {name} on {span.subject}", slot, subject)


def check_indexed_nodes(
    index: Uses,
    changes: Footprints,
    subject: str,
    excluded: Container[Slot] = (),
    new_dependencies: Sequence[Slot] = (),
) -> None:
    """Raise if a new access in `changes` races with an indexed one of a node not in `excluded`."""

    @functools.cache
    def find_nodes(start: int, end: int, writes: bool) -> list[Slot]:
        return [s for s in index.find_conflicting_nodes(start, end, writes) if s not in excluded]

    for slot, accesses in changes.items():
        old_ranges = {span[:3] for span in list_accesses(index.footprints[slot])}
        for span in list_accesses(accesses):
            for other in () if span[:3] in old_ranges else find_nodes(*span[:3]):
                reachability = index.reachability
                if not reachability.is_ordered(slot, other) and not any(
                    reachability.is_ancestor(other, source) for source in new_dependencies
                ):
                    check_pair(index, changes, slot, other, subject)


def _check_opacity(index: Uses, slot: Slot, old: Footprint, new: Footprint, subject: str) -> None:
    """Raise if a node that runs concurrently with others gains accesses that cannot be analyzed."""
    is_more_opaque = (
        (new.opacity and not old.opacity)
        or _REACH_RANKS[new.reach] > _REACH_RANKS[old.reach]
        or not set(new.words) <= set(old.words)
    )
    if is_more_opaque and (other := index.reachability.find_concurrent_node(slot)):
        raise mismatch(f"a node might race with {other}, since {new.opacity}", slot, subject)


def _find_races(topology: Outline, footprints: Footprints) -> Iterator[tuple[Slot, Slot]]:
    """Yield the racing pairs among the nodes of `footprints`."""
    flat = Flat(topology)
    slots = {index: slot for index, slot in enumerate(flat.slots) if slot and slot in footprints}
    spans = [
        list_accesses(footprints[slots[i]]) if i in slots else () for i in range(len(flat.slots))
    ]
    return ((slots[first], slots[second]) for first, second in find_racing_pairs(flat, spans))


def check_node_updates(
    index: Uses,
    footprints: Footprints,
    subject: str,
    scope: Outline | None = None,
    new_dependencies: Sequence[Slot] = (),
) -> None:
    """Raise `GraphUpdateError` if giving nodes new `footprints` would, or might, add a race.

    Args:
        index: The accesses before the update.
        footprints: The accesses after it, of the nodes that it updates.
        subject: "graph" or "executable", for the message.
        scope: The graph that has all those nodes, if there are several.
        new_dependencies: The nodes from which the update adds edges to those nodes.
    """
    changes = {s: f for s, f in footprints.items() if strip_operands(f) != index.footprints[s]}
    check_indexed_nodes(index, changes, subject, changes, new_dependencies)
    if scope is not None and len(changes) > 1:
        for first, second in _find_races(scope, changes):
            check_pair(index, changes, second, first, subject)
    for slot, accesses in changes.items():
        _check_opacity(index, slot, index.footprints[slot], accesses, subject)


# Updates of graphs. The caller holds the locks.


def _collect_footprints(root: GraphState) -> dict[Slot, Footprint]:
    return {s: get_node_footprint(state, s) for state in root.walk() for s in state.refresh()}


def _get_access_index(state: GraphState) -> Uses:
    if state.tree.access_index is None:
        state.tree.access_index = Uses(outline(state.root), _collect_footprints(state.root))
    index: Uses = state.tree.access_index
    return index


def replace_checked(state: GraphState, slot: Slot, operation: Operation) -> None:
    """Update a node of a parallelized graph, unless that would add a race."""
    old = state.operations.get(slot)
    if old is not None and is_scalar_change(old, operation):
        state.replace(slot, operation)
        return
    index, accesses = _get_access_index(state), footprint(operation)
    # `replace` orders the node after the allocation nodes whose memory it uses.
    allocation_nodes = [
        operand.slot
        for operand in operation.natives
        if isinstance(operand, GraphBlock) and operand.tree_key is state.tree.key
    ]
    check_node_updates(index, {slot: accesses}, "graph", new_dependencies=allocation_nodes)
    try:
        state.replace(slot, operation)
    finally:
        if state.operations.get(slot) is operation:
            index.note(slot, accesses)


def _merge_footprints(parts: Iterable[Footprint]) -> Footprint:
    parts = list(parts)
    return Footprint(
        tuple({span[:3]: span for part in parts for span in part.spans}.values()),
        next((part.opacity for part in parts if part.opacity), None),
        max((part.reach for part in parts), key=_REACH_RANKS.__getitem__, default="none"),
        tuple({word: None for part in parts for word in part.words}),
    )


def check_child_update(state: GraphState, slot: Slot, source: GraphState) -> None:
    """Raise if replacing the child of `slot` by `source` would add a race.

    The two may differ in topology, so each is treated as one node with all of its accesses.
    """
    (child,) = state.inner[slot]
    old_nodes, new_nodes = _collect_footprints(child), _collect_footprints(source)
    race = next(_find_races(outline(source), new_nodes), None)
    if race and not any(_find_races(outline(child), old_nodes)):
        raise mismatch(f"in the new child, {race[1]} would race with {race[0]}", slot, "graph")
    old, new = _merge_footprints(old_nodes.values()), _merge_footprints(new_nodes.values())
    if strip_operands(old) == strip_operands(new):
        return
    # The child's own nodes are ordered with `slot`, so only those outside it can race.
    index = _get_access_index(state)
    try:
        index.note(slot, old)
        check_node_updates(index, {slot: new}, "graph")
    finally:
        index.note(slot, Footprint())
