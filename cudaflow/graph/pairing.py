"""Matching an executable's nodes with another graph's, as cudaGraphExecUpdate does.

The bindings do not say why an update failed, nor which node took over from which. CUDA pairs the
nodes that nothing depends on in the order of their creation, then the dependencies of each pair in
the order in which they were added.
"""

from __future__ import annotations

import collections

import attrs

from ..errors import GraphUpdateError
from . import edges
from .edges import EdgeData
from .state import GraphState
from .tree import Slot


@attrs.frozen(eq=False)
class Outline:
    """A graph's structure at one moment. `dependencies` is in the order of creation."""

    dependencies: dict[Slot, list[tuple[Slot, EdgeData]]] = attrs.Factory(dict)
    inner: dict[Slot, list[Outline]] = attrs.Factory(dict)

    @property
    def leaves(self) -> list[Slot]:
        awaited = {slot for before in self.dependencies.values() for slot, _ in before}
        return [slot for slot in self.dependencies if slot not in awaited]


def outline(root: GraphState) -> Outline:
    pending = [(root, result := Outline())]
    while pending:
        state, own = pending.pop()
        own.dependencies.update((slot, []) for slot in state.refresh())
        slots = state.slots
        for source, target, data in edges.all_edges(state.handle):
            own.dependencies[slots[target]].append((slots[source], data))
        for slot, before in own.dependencies.items():
            if len(before) > 1:  # The list of all edges does not keep their order.
                before[:] = [(slots[h], data) for h, data in edges.incoming(slot.handle).items()]
        for slot, nested in state.inner.items():
            own.inner[slot] = [Outline() for _ in nested]
            pending += zip(nested, own.inner[slot], strict=True)
    return result


def mismatch(reason: str, slot: Slot | None, subject: str = "executable") -> GraphUpdateError:
    """The error for an update that cannot be made. Its `node` is still a slot."""
    where = f", at {slot}" if slot else ""
    error = GraphUpdateError(f"Cannot update the {subject}: {reason}{where}.")
    error.reason, error.node = reason, slot
    return error


def pair(old: Outline, new: Outline) -> dict[Slot, Slot]:
    """The old node for each new one, nested ones included."""
    twins: dict[Slot, Slot] = {}
    pending = [(old, new)]
    while pending:
        old, new = pending.pop()
        for after, before in _pair_level(old, new).items():
            twins[after] = before
            were, are = old.inner.get(before, []), new.inner.get(after, [])
            if len(were) != len(are):
                raise mismatch(
                    f"the number of bodies changed from {len(were)} to {len(are)}", after
                )
            pending += zip(were, are, strict=True)
    return twins


def _pair_level(old: Outline, new: Outline) -> dict[Slot, Slot]:
    was, now = len(old.dependencies), len(new.dependencies)
    if was != now:
        reason = f"the topology changed: the number of nodes went from {was} to {now}"
        raise mismatch(reason, _surplus(old, new))
    old_leaves, new_leaves = old.leaves, new.leaves
    if len(old_leaves) != len(new_leaves):
        raise mismatch("the topology changed: other nodes end the graph", _rewired(old, new))
    twins: dict[Slot, Slot] = {}
    taken: set[Slot] = set()
    pending = list(zip(old_leaves, new_leaves, strict=True))[::-1]
    while pending:
        before, after = pending.pop()
        if twins.get(after) is before:
            continue
        if after in twins or before in taken:
            raise mismatch("the topology changed: the dependencies or their order differ", after)
        if (before.kind, before.form) != (after.kind, after.form):
            raise mismatch(f"the node type changed from {before.form} to {after.form}", after)
        were, are = old.dependencies[before], new.dependencies[after]
        if len(were) != len(are):
            reason = f"the topology changed: {len(were)} dependencies became {len(are)}"
            raise mismatch(reason, after)
        if [data for _, data in were] != [data for _, data in are]:
            raise mismatch("the topology changed: the edge data differ", after)
        twins[after] = before
        taken.add(before)
        pending += ((a, b) for (a, _), (b, _) in zip(were, are, strict=True))
    return twins


def _surplus(old: Outline, new: Outline) -> Slot | None:
    """The first new node that has no like among the old ones."""
    spare = collections.Counter((slot.kind, slot.label) for slot in old.dependencies)
    for slot in new.dependencies:
        spare[slot.kind, slot.label] -= 1
        if spare[slot.kind, slot.label] < 0:
            return slot
    return None


def _rewired(old: Outline, new: Outline) -> Slot | None:
    """The first new node that waits for other nodes than the old one created in its place."""
    twins = dict(zip(old.dependencies, new.dependencies, strict=True))
    for before, after in twins.items():
        if [twins[s] for s, _ in old.dependencies[before]] != [
            s for s, _ in new.dependencies[after]
        ]:
            return after
    return None
