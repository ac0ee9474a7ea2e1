"""The nodes that arrange work and do none: empty ones, children and allocations."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..elements import DType
from ..errors import NotSupportedError, OwnershipError
from ..resources.blocks import Region
from ..resources.resource import Resource
from ..runtime import Harmless, call, rt
from .edges import PLAIN
from .state import Dependencies, GraphBlock, GraphState
from .tree import GraphBound, Slot, lock_all


def state_of(graph: object) -> GraphState:
    state = graph._open() if isinstance(graph, Resource) else None
    if not isinstance(state, GraphState):
        raise TypeError(
            f"graph must be a cudaflow Graph, not {type(graph).__name__}; "
            "Graph.wrap() takes another library's"
        )
    return state


@contextlib.contextmanager
def locked(*states: GraphState) -> Iterator[None]:
    """Lock and check graphs."""
    with lock_all(*(state.tree for state in states)):
        for state in states:
            state.check()
        yield


def add_empty(state: GraphState, after: Dependencies, label: str | None) -> Slot:
    def create(graph: Any, before: list[Any]) -> Any:
        return call("add", "an empty node", rt.cudaGraphAddEmptyNode, graph, before, len(before))

    return state.insert("empty", "empty", create, after, label)


# Children


def check_copyable(source: GraphState, action: str) -> None:
    source.tree.check_settled(action)
    for state in source.walk():
        state.refresh()
        if part := state.uncopyable_part:
            raise NotSupportedError(f"CUDA cannot {action} a graph that has {part}.")
        natives = (native for work in state.operations.values() for native in work.natives)
        if source.role == "body" or any(isinstance(native, GraphBound) for native in natives):
            raise NotSupportedError(
                f"CUDA cannot {action} a conditional's body, or a graph that uses an outer one's "
                "allocations or conditions."
            )


def _check_child(state: GraphState, source: GraphState) -> None:
    if source.tree is state.tree:
        raise ValueError("A graph cannot be its own child: add a clone of it")
    if source.tree.device != state.tree.device:
        raise ValueError(
            f"A graph of device {source.tree.device} cannot be the child of one of device "
            f"{state.tree.device}"
        )
    source.check_runnable()
    check_copyable(source, "make a child of")
    for nested in source.walk() if state.in_body else ():
        for slot in nested.slots.values():
            if slot.kind != "opaque":
                state.check_kind(slot.kind, nested.operations.get(slot))


def add_child(
    state: GraphState, source: GraphState, after: Dependencies, label: str | None
) -> Slot:
    """The caller holds both graphs' locks."""
    _check_child(state, source)

    def create(graph: Any, before: list[Any]) -> Any:
        add = rt.cudaGraphAddChildGraphNode
        return call("add", "a child graph", add, graph, before, len(before), source.handle)

    slot = state.insert("child", "child", create, after, label)
    state.attach_child(slot).mirror(source)
    return slot


def replace_child(state: GraphState, slot: Slot, source: GraphState) -> None:
    """The caller holds both graphs' locks."""
    state.tree.check_settled("replace a child of")
    _check_child(state, source)
    params = rt.cudaGraphNodeParams()
    params.type = rt.cudaGraphNodeType.cudaGraphNodeTypeGraph
    params.graph.graph = source.handle
    call("update", slot, rt.cudaGraphNodeSetParams, slot.handle, params)
    state.drop_inner(slot)
    state.attach_child(slot).mirror(source)


# Allocations


def add_alloc(
    state: GraphState,
    layout: tuple[int, tuple[int, ...], DType],
    after: Dependencies,
    label: str | None,
) -> Slot:
    state.check_kind("alloc")
    params = rt.cudaMemAllocNodeParams()
    params.bytesize = max(layout[0], 1)  # CUDA refuses an empty one.
    params.poolProps.allocType = rt.cudaMemAllocationType.cudaMemAllocationTypePinned
    params.poolProps.location.type = rt.cudaMemLocationType.cudaMemLocationTypeDevice
    params.poolProps.location.id = state.tree.device

    def create(graph: Any, before: list[Any]) -> Any:
        subject = f"an allocation of {layout[0]:,} bytes"
        with Harmless():
            return call(
                "add", subject, rt.cudaGraphAddMemAllocNode, graph, before, len(before), params
            )

    slot = state.insert("alloc", "alloc", create, after, label)
    block = GraphBlock(int(params.dptr), layout[0], state.tree, slot)
    state.extras[slot] = Region(block, block.handle, *layout)
    return slot


def add_free(state: GraphState, region: Region, after: Dependencies, label: str | None) -> Slot:
    state.check_kind("free")
    block = region.block
    if not isinstance(block, GraphBlock):
        raise OwnershipError(f"Only the memory of an allocation node can be freed, not {region!r}")
    if block.tree_key is not state.tree.key:
        block.refuse()
    if block.freed:
        raise OwnershipError(f"{block} already has a free node.")
    if region.nbytes != block.nbytes:
        raise ValueError(f"{block} can only be freed whole, and {region!r} is a part of it")

    def create(graph: Any, before: list[Any]) -> Any:
        add = rt.cudaGraphAddMemFreeNode
        with Harmless():
            return call("add", "a free node", add, graph, before, len(before), block.handle)

    slot = state.insert("free", "free", create, after | (block.users or {block.slot: PLAIN}), label)
    block.freed, state.extras[slot] = True, block
    return slot
