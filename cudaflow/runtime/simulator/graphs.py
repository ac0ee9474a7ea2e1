"""Graphs: their nodes, edges, copies and drawings."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ..bindings import NAMES_CONDITIONALS, rt
from .api import Handled, Refusal, api, expect, this_thread
from .work import ALLOC, CONDITIONAL, FREE, KERNEL, Work

# An edge's from_port, to_port and type.
Data = tuple[int, int, int]
PLAIN: Data = 0, 0, 0

_graph_ids = itertools.count(1)


class Node(Handled, native="cudaGraphNode_t"):
    def __init__(self, graph: Graph, work: Work) -> None:
        self.graph, self.work = graph, work
        self.before: dict[Node, Data] = {}
        self.after: dict[Node, Data] = {}
        self.inner: list[Graph] = []
        self.attributes: dict[int, bytes] = {}
        self.enabled = True
        graph.nodes[self] = None

    def link_from(self, source: Node, data: Data) -> None:
        self.before[source] = source.after[self] = data

    def destroy(self) -> None:
        for graph in self.inner:
            graph.destroy()
        self.unregister()


class Graph(Handled, native="cudaGraph_t"):
    def __init__(self, parent: Graph | None = None) -> None:
        self.parent, self.id, self.device = parent, next(_graph_ids), this_thread.device
        self.nodes: dict[Node, None] = {}
        self.kinds: set[int] = set()
        self.conditions: dict[int, Any] = {}
        self.user_objects: list[UserObject] = []
        self.is_child = self.capturing = False
        self.executables = 0

    @property
    def has_memory_nodes(self) -> bool:
        return ALLOC in self.kinds or FREE in self.kinds

    @property
    def is_unique(self) -> bool:
        """Whether CUDA will neither copy it nor instantiate it twice."""
        return self.has_memory_nodes or bool(self.conditions) or CONDITIONAL in self.kinds

    def walk(self) -> list[Graph]:
        graphs = [self]
        for graph in graphs:
            graphs += (inner for node in graph.nodes for inner in node.inner)
        return graphs

    def members(self, handles: Iterable[Any] | None) -> list[Node]:
        nodes = [Node.of(handle) for handle in handles or ()]
        expect(all(node.graph is self for node in nodes))
        return nodes

    def add(self, work: Work, before: dict[Node, Data]) -> Node:
        expect(not (self.is_child and work.kind in (ALLOC, FREE, CONDITIONAL)), 801)
        for source, data in before.items():
            _check_edge(source, work.kind, data)
        node = Node(self, work).register()
        self.kinds.add(work.kind)
        for source, data in before.items():
            node.link_from(source, data)
        return node

    def copy(self, parent: Graph | None, twins: dict[Node, Node], *, public: bool) -> Graph:
        """A deep copy, whose nodes are entered in `twins`. Only a public one has handles."""
        graph = Graph(parent)
        graph.kinds, graph.conditions = set(self.kinds), dict(self.conditions)
        graph.user_objects, graph.is_child = list(self.user_objects), parent is not None
        for node in self.nodes:
            twins[node] = twin = Node(graph, node.work)
            twin.attributes = dict(node.attributes)
            twin.inner = [inner.copy(graph, twins, public=public) for inner in node.inner]
            if public:
                twin.register()
        for node in self.nodes:
            for source, data in node.before.items():
                twins[node].link_from(twins[source], data)
        return graph.register() if public else graph

    def destroy(self) -> None:
        for node in self.nodes:
            node.destroy()
        self.user_objects = []
        self.unregister()


def edge_data(natives: Sequence[Any] | None, count: int) -> list[Data]:
    return [(d.from_port, d.to_port, int(d.type)) for d in natives] if natives else [PLAIN] * count


def native_edge_data(data: Iterable[Data]) -> Iterator[Any]:
    for item in data:
        native = rt.cudaGraphEdgeData()
        native.from_port, native.to_port, native.type = item
        yield native


def _check_edge(source: Node, target_kind: int, data: Data) -> None:
    allowed = [PLAIN]
    if source.work.kind == KERNEL:
        allowed += [(2, 0, 0), (1, 0, 1), (2, 0, 1)] if target_kind == KERNEL else [(2, 0, 0)]
    expect(data in allowed)


api(1, name="cudaGraphCreate", survives_faults=True)(lambda flags: Graph().register().handle)


@api(1)
def cudaGraphNodeGetType(handle: Any) -> Any:
    kind = Node.of(handle).work.kind
    expect(kind != CONDITIONAL or NAMES_CONDITIONALS, 999)
    return rt.cudaGraphNodeType(kind)


@api(survives_faults=True)
def cudaGraphDestroy(handle: Any) -> None:
    graph = Graph.of(handle)
    expect(graph.parent is None)
    expect(not graph.capturing, 401)
    graph.destroy()


@api(1)
def cudaGraphClone(handle: Any) -> Any:
    expect(not Graph.of(handle).is_unique, 801)
    return Graph.of(handle).copy(None, {}, public=True).handle


@api()
def cudaGraphDestroyNode(handle: Any) -> None:
    node = Node.of(handle)
    expect(not node.graph.capturing, 401)
    expect(not node.graph.has_memory_nodes, 801)
    for source in node.before:
        del source.after[node]
    for target in node.after:
        del target.before[node]
    del node.graph.nodes[node]
    node.destroy()


def _ends(handle: Any, sources: Any, targets: Any, data: Any, count: int) -> Any:
    members = Graph.of(handle).members
    return zip(members(sources), members(targets), edge_data(data, count), strict=True)


@api()
def cudaGraphAddDependencies(*args: Any) -> None:
    for source, target, data in _ends(*args):
        expect(source is not target and source not in target.before)
        _check_edge(source, target.work.kind, data)
        target.link_from(source, data)


@api()
def cudaGraphRemoveDependencies(*args: Any) -> None:
    expect(not Graph.of(args[0]).has_memory_nodes, 801)
    for source, target, data in _ends(*args):
        expect(target.before.get(source) == data)
        del target.before[source], source.after[target]


def _listed(nodes: Collection[Node], room: int) -> tuple[list[Any], int]:
    return [node.handle for node in itertools.islice(nodes, room)], len(nodes)


def _with_data(links: dict[Node, Data], room: int) -> tuple[list[Any], list[Any], int]:
    handles, count = _listed(links, room)
    return handles, list(itertools.islice(native_edge_data(links.values()), room)), count


api(2, name="cudaGraphGetNodes")(lambda graph, room=0: _listed(Graph.of(graph).nodes, room))
api(3, name="cudaGraphNodeGetDependencies")(lambda n, room=0: _with_data(Node.of(n).before, room))
api(3, name="cudaGraphNodeGetDependentNodes")(lambda n, room=0: _with_data(Node.of(n).after, room))


@api(2)
def cudaGraphGetRootNodes(handle: Any, room: int = 0) -> Any:
    return _listed([node for node in Graph.of(handle).nodes if not node.before], room)


@api(4)
def cudaGraphGetEdges(handle: Any, room: int = 0) -> Any:
    links = [(a, b, data) for a in Graph.of(handle).nodes for b, data in a.after.items()]
    sources, targets = [a.handle for a, *_ in links[:room]], [b.handle for _, b, _ in links[:room]]
    return sources, targets, list(native_edge_data(link[2] for link in links[:room])), len(links)


def _drawing(graph: Graph, flags: int) -> Iterator[str]:
    names = {node: f'"graph_{graph.id}_node_{i}"' for i, node in enumerate(graph.nodes)}
    yield f'subgraph cluster_{graph.id} {{\nlabel="graph_{graph.id}";'
    for index, (node, name) in enumerate(names.items()):
        kind, subject = node.work.kind, node.work.subject
        fields = [rt.cudaGraphNodeType(kind).name.removeprefix("cudaGraphNodeType").upper()]
        if kind == KERNEL:
            fields.append(f"{{ID | {index} | {subject.describe(flags & 5)}}}")
        if flags & 1025:
            fields.append(f"{{node handle | {node.number:#018x}}}")
        if kind == CONDITIONAL:
            fields.append(f"{{Conditional Type| {('IF', 'WHILE', 'SWITCH')[node.work.params]}}}")
        fields += (f"{{Body | graph_{inner.id}}}" for inner in node.inner)
        yield f'{name}[shape="record" label="{{' + "\n| ".join(fields) + '}"];'
        yield from (f"{names[source]} -> {name};" for source in node.before)
    yield "}"


@api()
def cudaGraphDebugDotPrint(handle: Any, path: bytes, flags: int) -> None:
    lines = (line for graph in Graph.of(handle).walk() for line in _drawing(graph, flags))
    try:
        with open(path, "w") as file:
            file.write("\n".join(("digraph dot {", *lines, "}\n")))
    except OSError:
        raise Refusal(304) from None


class UserObject(Handled, native="cudaUserObject_t"):
    """Python's reference count stands for CUDA's."""

    def __init__(self, pointer: int, destructor: int) -> None:
        self._pointer, self._destroy = pointer, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destructor)

    def __del__(self) -> None:
        self._destroy(self._pointer)


api(1, name="cudaUserObjectCreate")(lambda *args: UserObject(*args[:2]).register().handle)
api(name="cudaUserObjectRelease")(lambda handle, count: UserObject.of(handle).unregister())


@api()
def cudaGraphRetainUserObject(graph: Any, handle: Any, count: int, flags: int) -> None:
    Graph.of(graph).user_objects.append(UserObject.of(handle))
