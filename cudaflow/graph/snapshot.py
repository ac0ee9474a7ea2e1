"""Frozen copies of a graph's structure."""

from __future__ import annotations

import collections

import attrs

from ..operations.params import Params
from ..values import LARGEST_SIZE, integer
from . import edges
from .describe import describe
from .edges import EdgeData
from .state import GraphState


@attrs.frozen
class NodeSnapshot:
    """`index` is the node's place in `graph.nodes`."""

    index: int
    kind: str
    label: str | None
    params: Params
    dependency_count: int
    dependent_count: int


@attrs.frozen
class EdgeSnapshot:
    """An edge between two node indices."""

    source: int
    target: int
    data: EdgeData


@attrs.frozen
class GraphSnapshot:
    """The counts are whole. The lists stop at the bounds that were asked for."""

    node_count: int
    root_count: int
    edge_count: int
    nodes: tuple[NodeSnapshot, ...]
    roots: tuple[int, ...]
    edges: tuple[EdgeSnapshot, ...]

    @property
    def truncated(self) -> bool:
        listed = len(self.nodes), len(self.roots), len(self.edges)
        return listed != (self.node_count, self.root_count, self.edge_count)


def take_snapshot(state: GraphState, **bounds: int | None) -> GraphSnapshot:
    max_nodes, max_roots, max_edges = (
        None if bound is None else integer(bound, name, 0, LARGEST_SIZE)
        for name, bound in bounds.items()
    )
    slots = state.refresh()
    index = {int(slot.handle): i for i, slot in enumerate(slots)}
    links = [(index[a], index[b], data) for a, b, data in edges.all_edges(state.handle)]
    after, before = (collections.Counter(link[end] for link in links) for end in (0, 1))
    roots = [i for i in range(len(slots)) if i not in before]
    return GraphSnapshot(
        len(slots),
        len(roots),
        len(links),
        tuple(
            NodeSnapshot(i, slot.kind, slot.label, describe(state, slot), before[i], after[i])
            for i, slot in enumerate(slots[:max_nodes])
        ),
        tuple(roots[:max_roots]),
        tuple(EdgeSnapshot(*link) for link in links[:max_edges]),
    )
