"""Edges as CUDA reports them. They are never mirrored, since captures add them unseen."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, SupportsIndex

import attrs

from ..runtime import call, rt
from ..values import choice, integer

_TYPES = {"default": 0, "programmatic": 1}


def _port(value: SupportsIndex) -> int:
    return integer(value, "a port", 0, 255)


@attrs.frozen
class EdgeData:
    """What an edge waits for. By default, the whole of the node before.

    From a kernel, port 1 fires when every block has called
    `cudaTriggerProgrammaticLaunchCompletion`, and port 2 when every block has started. A
    programmatic edge joins two kernels, and the second calls `cudaGridDependencySynchronize`.
    """

    from_port: int = attrs.field(default=0, converter=_port)
    to_port: int = attrs.field(default=0, converter=_port)
    type: Literal["default", "programmatic"] = "default"

    def __attrs_post_init__(self) -> None:
        choice(self.type, "type", _TYPES)


PLAIN = EdgeData()


def check_edge_data(data: EdgeData, source_kind: str, target_kind: str) -> None:
    programmatic = data.type == "programmatic"
    if data.to_port:
        raise ValueError("No node has a to_port other than 0")
    if programmatic and not (source_kind == target_kind == "kernel" and data.from_port in (1, 2)):
        raise ValueError(
            "A programmatic edge joins two kernel nodes, from port 1 or 2; this one goes from "
            f"port {data.from_port} of a {source_kind} node to a {target_kind} node"
        )
    if not programmatic and data.from_port and (source_kind, data.from_port) != ("kernel", 2):
        raise ValueError("An edge of the default type leaves from port 0, or port 2 of a kernel")


def to_native(data: Sequence[EdgeData]) -> list[Any] | None:
    if all(item is PLAIN or item == PLAIN for item in data):
        return None
    natives = [rt.cudaGraphEdgeData() for _ in data]
    for native, item in zip(natives, data, strict=True):
        native.from_port, native.to_port = item.from_port, item.to_port
        native.type = _TYPES[item.type]
    return natives


def from_native(native: Any) -> EdgeData:
    if not (native.from_port or native.to_port or native.type):
        return PLAIN
    return EdgeData(native.from_port, native.to_port, "programmatic" if native.type else "default")


def count(function: Callable[..., Any], handle: Any) -> int:
    """The length that one of the runtime's count-then-fill queries reports."""
    return int(call("inspect", "a graph", function, handle, 0)[-1])


def listing(function: Callable[..., Any], handle: Any) -> Any:
    """The lists from such a query, or None if they are empty."""
    length = count(function, handle)
    return call("inspect", "a graph", function, handle, length)[:-1] if length else None


def node_handles(function: Callable[..., Any], graph: Any) -> list[int]:
    found = listing(function, graph)
    return list(map(int, found[0])) if found else []


def all_edges(graph: Any) -> Iterator[tuple[int, int, EdgeData]]:
    sources, targets, data = listing(rt.cudaGraphGetEdges, graph) or ((), (), ())
    return zip(map(int, sources), map(int, targets), map(from_native, data), strict=True)


def _neighbours(function: Callable[..., Any], node: Any) -> dict[int, EdgeData]:
    nodes, data = listing(function, node) or ((), ())
    return dict(zip(map(int, nodes), map(from_native, data), strict=True))


def incoming(node: Any) -> dict[int, EdgeData]:
    return _neighbours(rt.cudaGraphNodeGetDependencies, node)


def outgoing(node: Any) -> dict[int, EdgeData]:
    return _neighbours(rt.cudaGraphNodeGetDependentNodes, node)


def is_leaf(node: Any) -> bool:
    return not count(rt.cudaGraphNodeGetDependentNodes, node)


def edge_between(source: int, target: int) -> EdgeData | None:
    """The data of that edge, if it exists. It reads the shorter list, so hubs stay cheap."""
    out = count(rt.cudaGraphNodeGetDependentNodes, source)
    if out < count(rt.cudaGraphNodeGetDependencies, target):
        return outgoing(source).get(target)
    return incoming(target).get(source)


def find_path(start: int, goal: int) -> list[int] | None:
    """A path along the edges. Searching from both ends costs what the smaller side does."""
    if is_leaf(start) or not count(rt.cudaGraphNodeGetDependencies, goal):
        return [start] if start == goal else None
    came_from: tuple[dict[int, int | None], ...] = {start: None}, {goal: None}
    frontiers = [start], [goal]
    while all(frontiers):
        for side, step in enumerate((outgoing, incoming)):
            node = frontiers[side].pop()
            if node in came_from[1 - side]:
                before, after = (_trail(trails, node) for trails in came_from)
                return before[::-1] + after[1:]
            for neighbour in step(node):
                if neighbour not in came_from[side]:
                    came_from[side][neighbour] = node
                    frontiers[side].append(neighbour)
    return None


def _trail(came_from: dict[int, int | None], node: int) -> list[int]:
    trail = [node]
    while (previous := came_from[trail[-1]]) is not None:
        trail.append(previous)
    return trail
