"""A copy of a graph with other edges: a clone where CUDA allows one, and a rebuild otherwise."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..errors import NotSupportedError
from ..graph import edges, structure
from ..graph.conditions import Condition, add_conditional
from ..graph.graph import Graph
from ..graph.order import descend, in_order
from ..graph.pairing import Outline
from ..graph.state import GraphState
from ..graph.tree import Slot
from ..resources.blocks import Region
from ..runtime import call, rt


def check_copyable(state: GraphState, action: str) -> None:
    state.tree.check_settled(action)
    if state.role != "root":
        structure.check_copyable(state, action)
    if not (part := state.uncopyable_part):
        return
    for nested in state.walk():
        for slot in nested.slots.values():
            if not _is_ours(nested, slot):
                problem = f"another library added its {slot}"
            elif _has_given_its_handle(slot, nested.extras.get(slot)):
                problem = f"the raw handle of its {slot} has been read, and would be stale"
            else:
                continue
            raise NotSupportedError(
                f"Cannot {action} this graph: CUDA cannot clone a graph with {part}, and cudaflow "
                f"cannot rebuild it because {problem}."
            )


def _has_given_its_handle(slot: Slot, extra: Any) -> bool:
    if slot.kind == "alloc":
        return bool(extra.block.address_was_read)
    return slot.kind == "conditional" and extra[0]._handle_was_read


def _is_ours(state: GraphState, slot: Slot) -> bool:
    return slot in state.operations or slot in state.extras or slot.kind in ("empty", "child")


def copy_graph(graph: Graph, was: Outline, plan: Outline) -> Graph:
    """A copy with the edges of `plan`. `copy[node]` finds a node in it. Hold the graph's lock."""
    state = graph._open()
    if state.uncopyable_part:
        return _Rebuild(graph).run(state, plan)
    copy = graph.clone()
    if plan is not was:
        rewire(copy._open(), copy._originals, was, plan)
    return copy


def rewire(root: GraphState, twins: dict[Slot, Slot], was: Outline, plan: Outline) -> None:
    """Give `root`, whose nodes are the `twins` of those in `was`, the edges of `plan`."""
    root.tree.edges_go_forward = False
    pending = [(root, was, plan)]
    for state, old, new in pending:
        before, after = (
            {(a, b, data): None for b, sources in level.dependencies.items() for a, data in sources}
            for level in (old, new)
        )
        for function, links in (
            (rt.cudaGraphRemoveDependencies, [link for link in before if link not in after]),
            (rt.cudaGraphAddDependencies, [link for link in after if link not in before]),
        ):
            if links:
                ends = ([twins[link[end]].handle for link in links] for end in (0, 1))  # type: ignore[index]
                data = edges.to_native([link[2] for link in links])
                call("rewire", "a graph", function, state.handle, *ends, data, len(links))
        for slot, (nested,) in old.inner.items():
            pending.append((state.inner[twins[slot]][0], nested, new.inner[slot][0]))


class _Rebuild:
    def __init__(self, graph: Graph) -> None:
        self._copy = Graph(device=graph._device)
        self._twins = self._copy._originals
        # The copy's own allocations and conditions, for the original's.
        self._own: dict[object, Any] = {}

    def run(self, source: GraphState, plan: Outline) -> Graph:
        descend(self._fill, source, self._copy._open(), plan)
        return self._copy

    def _move(self, operand: object) -> object:
        if isinstance(operand, Region) and operand.block in self._own:
            block = self._own[operand.block].block
            handle = block.handle + operand.handle - operand.block.handle
            return Region(block, handle, operand.nbytes, operand.shape, operand.dtype)
        return self._own[operand] if isinstance(operand, Condition) else operand

    def _fill(
        self, source: GraphState, target: GraphState, plan: Outline
    ) -> Iterator[tuple[GraphState, GraphState, Outline]]:
        target.keep(source.kept)
        for condition in source.conditions:
            self._own[condition] = condition._copy_to(target)
        for slot in in_order(plan):
            after = {self._twins[other]: data for other, data in plan.dependencies[slot]}
            extra: Any = source.extras.get(slot)
            inner = source.inner.get(slot, ())
            if slot in source.operations:
                twin = target.add(source.operations[slot].moved(self._move), after, slot.label)
                if slot.kind == "kernel":
                    copy = rt.cudaGraphKernelNodeCopyAttributes
                    call("copy", slot, copy, twin.handle, slot.handle)
            elif slot.kind == "empty":
                twin = structure.add_empty(target, after, slot.label)
            elif slot.kind == "alloc":
                layout = extra.nbytes, extra.shape, extra.dtype
                twin = structure.add_alloc(target, layout, after, slot.label)
                self._own[extra.block] = target.extras[twin]
            elif slot.kind == "free":
                twin = structure.add_free(target, self._own[extra], after, slot.label)
            elif slot.kind == "conditional":
                condition, kind = self._own[extra[0]], extra[1]
                twin = add_conditional(target, kind, condition, len(inner), after, slot.label)
            else:
                empty = Graph(device=source.tree.device)._open()
                twin = structure.add_child(target, empty, after, slot.label)
            self._twins[slot] = twin
            if inner:
                yield from zip(inner, target.inner[twin], plan.inner[slot], strict=True)
