"""Graphs, as users see them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsIndex, cast, overload

from numpy.typing import DTypeLike

from ..errors import OwnershipError
from ..interop.handles import graph_handle
from ..locks import Lock
from ..operations.callback import Call
from ..operations.kernel import KernelLike, as_launch
from ..operations.operation import Operation
from ..operations.params import ConditionalKind
from ..operations.signals import Record, Wait
from ..operations.transfer import Copy, Fill
from ..ownership import Kept, Native
from ..resources.device import DeviceLike, ExecutionContext, device_index
from ..resources.event import Event
from ..resources.foreign import Unseen
from ..resources.memory import Memory, MemoryLike, as_region
from ..resources.resource import Resource, StreamLike, lane_of
from ..runtime import Harmless, call, is_allowed, require, rt
from ..values import ShapeLike, choice, instance, integer
from . import edges, nodes, structure
from .conditions import MOST_CASES, Condition, add_conditional
from .drawable import Drawable
from .dump import dot
from .edges import PLAIN, EdgeData
from .executable import GraphExec
from .foreign_operands import retain_foreign_operands
from .instance import Instance, InstantiateFlags
from .nodes import After, Edge, Node
from .snapshot import GraphSnapshot, take_snapshot
from .state import Dependencies, GraphState, check_one
from .structure import locked, state_of
from .tree import Slot, Tree

# The cudaGraphDebugDotFlags.
_DOT_FLAGS = {
    **{"verbose": 1, "kernel": 4, "copy": 8, "fill": 16, "call": 32, "event": 64},
    **{"semaphore_signal": 128, "semaphore_wait": 256, "kernel_attributes": 512},
    **{"handles": 1024, "conditional": 32768},
}

# The graphs whose handles other code knows, so that wrapping one again gives the same object.
_known: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_known_lock = Lock(reentrant=True)


class Graph(Resource[GraphState], Drawable):
    """Work and the order that it needs. It holds every buffer, event, kernel and callback used.

    Each `add_...` takes `after=`: a node, a (node, EdgeData) pair, or several of either.
    """

    __slots__ = ("_originals", "_outer")

    # Set by the package: the analysis layer draws it, since a picture marks the races.
    _svg: ClassVar[Callable[[Graph, str | os.PathLike[str] | None], str]]

    def __init__(self, *, device: DeviceLike = None) -> None:
        index = device_index(device)
        self._adopt_tree(Tree(call("create", "a graph", rt.cudaGraphCreate, 0), index))

    def _adopt_tree(self, tree: Tree) -> Self:
        return self._adopt(GraphState(tree, tree.handle), None)

    def _adopt(self, state: GraphState, outer: Graph | None) -> Self:
        super().__init__(state, state.tree.device)
        # The outermost graph, which a nested one keeps alive.
        self._outer = outer
        # For a clone, its node for each of the original's.
        self._originals: dict[Slot, Slot] = {}
        state.wrapper = weakref.ref(self)
        return self

    @classmethod
    def wrap(cls, graph: object, *, owner: object = None, device: DeviceLike = None) -> Graph:
        """Borrow another library's graph, or a handle of one. It is never destroyed from here.

        `graph` and `owner` are held by this object and by its clones, parents and executables.
        """
        if isinstance(graph, Graph):
            graph._open()
            return graph
        handle, index = graph_handle(graph), device_index(device)
        with _known_lock:
            if (known := _known.get(handle)) is None or known.closed:
                tree = Tree(rt.cudaGraph_t(handle), index, owner=(graph, owner))
                known = _known[handle] = object.__new__(cls)._adopt_tree(tree)
        with known._locked() as state:
            held = [kept.handle for kept in state.kept]
            for item in (None if isinstance(graph, int) else graph, owner):
                if state.tree.owner is not None and not any(item is other for other in held):
                    state.kept.append(Unseen(item, index))
            for nested in state.walk():
                retain_foreign_operands(nested, nested.refresh())
        return known

    def close(self) -> None:
        """Let go of the graph and its operands. Its executables, clones and parents go on.

        A body or a child belongs to its node, and closes only with that.
        """
        if self._outer is not None:
            return
        state, self._state = self._state, None
        if state is not None and is_allowed():
            with state.tree.lock:
                state.tree.closed = True
                for nested in list(state.walk()):
                    nested.clear()

    @property
    def closed(self) -> bool:
        state = self._state
        return state is None or state.gone

    @property
    def handle(self) -> int:
        with self._locked() as state:
            handle, state.tree.edges_go_forward = int(state.handle), False
            state.tree.access_index = None
        _known[handle] = self
        return handle

    @property
    def id(self) -> int:
        """The id that profilers show. It needs CUDA 13.1."""
        with self._locked() as state:
            return int(require("cudaGraphGetId", "13.1", "A graph's id")(state.handle))

    # Between the user's objects and the state

    def _locked(self) -> GraphState:
        """The state, whose `with` block locks and checks it."""
        return self._open()

    def _node(self, slot: Slot) -> Any:
        node = slot.node() if slot.node else None
        if node is None or node._graph is not self:
            node = nodes.NODE_CLASSES[slot.kind](self, slot)
            slot.node = weakref.ref(node)
        return node

    def _nested(self, state: GraphState) -> Graph:
        graph: Graph | None = state.wrapper() if state.wrapper else None
        if graph is None:
            graph = object.__new__(Graph)._adopt(
                state, self if self._outer is None else self._outer
            )
        return graph

    def _locate(self, slot: Slot) -> Node:
        """The node for a slot of this graph or a nested one."""
        node: Node = self._nested(cast(GraphState, slot.state()))._node(slot)
        return node

    def _slot(self, node: object) -> Slot:
        checked = instance(node, "node", Node)
        if checked._graph is not self or checked._slot.removed:
            checked._check()
            raise OwnershipError(f"{node!r} belongs to another graph.")
        return checked._slot

    def _dependencies(self, after: After) -> Dependencies:
        if isinstance(after, Node):
            slot = after._slot
            return {slot if after._graph is self and not slot.removed else self._slot(after): PLAIN}
        if after is None:
            return {}
        if not isinstance(after, Iterable) or isinstance(after, str):
            raise TypeError(f"after takes nodes, not {after!r}; graph[label] finds one")
        items: list[Any] = list(after.items() if isinstance(after, Mapping) else after)
        if len(items) == 2 and isinstance(items[1], EdgeData):
            items = [tuple(items)]
        pairs = (
            item if isinstance(item, tuple) and len(item) == 2 else (item, PLAIN) for item in items
        )
        return {self._slot(node): instance(data, "edge data", EdgeData) for node, data in pairs}

    # Adding nodes

    def _add(self, operation: Operation, after: After, label: str | None) -> Any:
        state = self._open()
        with state.tree.lock:
            state.check()
            return self._node(state.add(operation, self._dependencies(after), label))

    def add_kernel(
        self,
        kernel: KernelLike,
        *args: object,
        grid: ShapeLike | None = None,
        block: ShapeLike | None = None,
        shared_bytes: SupportsIndex = 0,
        cooperative: bool = False,
        cluster: ShapeLike | None = None,
        after: After = None,
        label: str | None = None,
    ) -> nodes.KernelNode:
        launch = as_launch(
            self._device, kernel, args, grid, block, shared_bytes, cooperative, cluster
        )
        node: nodes.KernelNode = self._add(launch, after, label)
        return node

    def add_copy(
        self, dst: MemoryLike, src: MemoryLike, *, after: After = None, label: str | None = None
    ) -> nodes.CopyNode:
        """A NumPy operand is held, and is read or written at each launch."""
        node: nodes.CopyNode = self._add(Copy.create(self._device, dst, src), after, label)
        return node

    def add_fill(
        self, dst: MemoryLike, value: object, *, after: After = None, label: str | None = None
    ) -> nodes.FillNode:
        node: nodes.FillNode = self._add(Fill.create(self._device, dst, value), after, label)
        return node

    def add_record(
        self, event: Event, *, after: After = None, label: str | None = None
    ) -> nodes.RecordNode:
        node: nodes.RecordNode = self._add(Record.create(self._device, event), after, label)
        return node

    def add_wait(
        self, event: Event, *, after: After = None, label: str | None = None
    ) -> nodes.WaitNode:
        node: nodes.WaitNode = self._add(Wait.create(self._device, event), after, label)
        return node

    def add_call(
        self, fn: Callable[[], object], *, after: After = None, label: str | None = None
    ) -> nodes.CallNode:
        node: nodes.CallNode = self._add(Call.create(self._device, fn), after, label)
        return node

    def add_empty(self, *, after: After = None, label: str | None = None) -> nodes.EmptyNode:
        """A node that only joins and orders others."""
        with self._locked() as state:
            slot = structure.add_empty(state, self._dependencies(after), label)
            node: nodes.EmptyNode = self._node(slot)
        return node

    def add_child(
        self, graph: Graph, *, after: After = None, label: str | None = None
    ) -> nodes.ChildNode:
        """A node that runs a copy of `graph`, as it is now."""
        state, source = self._open(), state_of(graph)
        with locked(state, source):
            slot = structure.add_child(state, source, self._dependencies(after), label)
            node: nodes.ChildNode = self._node(slot)
        return node

    def add_alloc(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "u1",
        *,
        after: After = None,
        label: str | None = None,
    ) -> nodes.AllocNode:
        """A node that allocates its `memory` at each launch."""
        layout = Memory._measure(shape, dtype)
        with self._locked() as state:
            slot = structure.add_alloc(state, layout, self._dependencies(after), label)
            node: nodes.AllocNode = self._node(slot)
        return node

    def add_free(
        self, memory: Memory | nodes.AllocNode, *, after: After = None, label: str | None = None
    ) -> nodes.FreeNode:
        """A node that frees an allocation of this graph, after all the nodes that use it."""
        region = as_region(getattr(memory, "memory", memory), self._device)
        with self._locked() as state:
            slot = structure.add_free(state, region, self._dependencies(after), label)
            node: nodes.FreeNode = self._node(slot)
        return node

    def condition(
        self, default: int = 0, *, reset: bool = True, context: ExecutionContext | None = None
    ) -> Condition:
        """A value for a kernel to set, which must drive one conditional node.

        Each launch starts it at `default`. With `reset=False` it keeps the last launch's value,
        and is undefined until it is first set.
        """
        with self._locked() as state:
            return Condition(state, default, reset, context)

    def add_if(
        self,
        condition: Condition,
        *,
        else_: bool = False,
        after: After = None,
        label: str | None = None,
    ) -> nodes.ConditionalNode:
        """Run `bodies[0]` if the condition is not 0; with `else_`, run `bodies[1]` otherwise."""
        return self._add_conditional("if", condition, 2 if else_ else 1, after, label)

    def add_while(
        self, condition: Condition, *, after: After = None, label: str | None = None
    ) -> nodes.ConditionalNode:
        """Run `bodies[0]` for as long as the condition is not 0, testing before each iteration."""
        return self._add_conditional("while", condition, 1, after, label)

    def add_switch(
        self, condition: Condition, n: int, *, after: After = None, label: str | None = None
    ) -> nodes.ConditionalNode:
        """Run `bodies[condition]`, or nothing if the condition is `n` or more."""
        count = integer(n, "n", 1, MOST_CASES)
        return self._add_conditional("switch", condition, count, after, label)

    def _add_conditional(
        self, kind: ConditionalKind, condition: Condition, n: int, after: After, label: str | None
    ) -> nodes.ConditionalNode:
        with self._locked() as state:
            before = self._dependencies(after)
            slot = add_conditional(state, kind, condition, n, before, label)
            node: nodes.ConditionalNode = self._node(slot)
        return node

    # Editing

    def add_edge(self, source: Node, target: Node, data: EdgeData = PLAIN) -> None:
        """Make `target` wait for `source`. An edge that would close a cycle is refused."""
        with self._locked() as state:
            ends = self._slot(source), self._slot(target)
            state.tree.check_settled("add an edge to")
            state.add_edge(*ends, PLAIN if data is None else instance(data, "data", EdgeData))

    def remove_edge(self, source: Node, target: Node, data: EdgeData | None = None) -> None:
        """`data`, if given, must be the edge's."""
        with self._locked() as state:
            state.remove_edge(self._slot(source), self._slot(target), data)

    def remove(self, node: Node) -> None:
        """Remove a node with its edges, and let go of its operands."""
        with self._locked() as state:
            state.remove(self._slot(node))

    # Looking

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes in the order of their creation, without those of nested graphs."""
        with self._locked() as state:
            state.tree.dump.clear()
            return tuple(map(self._node, state.refresh()))

    @property
    def roots(self) -> tuple[Node, ...]:
        """The nodes that wait for no other."""
        with self._locked() as state:
            return tuple(map(self._node, state.roots()))

    @property
    def edges(self) -> tuple[Edge, ...]:
        with self._locked() as state:
            nodes = {int(slot.handle): self._node(slot) for slot in state.refresh()}
            found = edges.all_edges(state.handle)
            return tuple([Edge(nodes[a], nodes[b], data) for a, b, data in found])

    def __contains__(self, node: object) -> bool:
        """Whether a node is one of `nodes`, or a label is found here."""
        with self._locked() as state:
            if isinstance(node, str):
                return bool(state.labelled(node))
            return isinstance(node, Node) and node._graph is self and not node._slot.removed

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    @overload
    def __getitem__[N: Node](self, key: N) -> N: ...
    @overload
    def __getitem__(self, key: str) -> Node: ...
    def __getitem__(self, key: str | Node) -> Node:
        """The node with a label, nested ones included; or a clone's node for an original's."""
        with self._locked() as state:
            if isinstance(key, str):
                check_one(key, len(found := state.labelled(key)))
                return self._locate(found[0])
            if not isinstance(key, Node):
                raise TypeError(f"A graph takes a label or a node, not {type(key).__name__}")
            key._check()
            if key._slot not in self._originals:
                node: Node = self._node(self._slot(key))
                return node
            twin = self._originals[key._slot]
            if twin.removed:
                self._node(twin)._check()
            return self._locate(twin)

    def snapshot(
        self,
        max_nodes: int | None = None,
        max_roots: int | None = None,
        max_edges: int | None = None,
    ) -> GraphSnapshot:
        """A frozen, pointer-free copy of the structure, with lists no longer than the bounds."""
        with self._locked() as state:
            state.tree.dump.clear()
            return take_snapshot(
                state, max_nodes=max_nodes, max_roots=max_roots, max_edges=max_edges
            )

    def to_dot(
        self, path: str | os.PathLike[str] | None = None, *, flags: str | Iterable[str] = ()
    ) -> str:
        """CUDA's Graphviz description, which is also written to `path` if that is given.

        `flags` add detail: "verbose", "kernel", "copy", "fill", "call", "event", "conditional",
        "semaphore_signal", "semaphore_wait", "kernel_attributes" and "handles".
        """
        names = [flags] if isinstance(flags, str) else flags
        bits = sum({choice(name, "a DOT flag", _DOT_FLAGS) for name in names})
        with self._locked() as state:
            text = dot(state.handle, bits)
        if path is not None:
            Path(path).write_text(text, encoding="utf-8")
        return text

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        """A picture with its races marked, also written to `path`. It needs the pictures extra."""
        return Graph._svg(self, path)

    # Copying

    def clone(self) -> Graph:
        """An independent copy. `clone[node]` is its node for one of this graph's."""
        with self._locked() as state, Harmless(self._device):
            structure.check_copyable(state, "clone")
            tree = Tree(call("clone", self, rt.cudaGraphClone, state.handle), self._device)
            clone = object.__new__(Graph)._adopt_tree(tree)
            clone._originals = clone._open().mirror(state)
            return clone

    def instantiate(
        self,
        *,
        auto_free: bool = False,
        device_launch: bool = False,
        node_priority: bool = False,
        upload: StreamLike | None = None,
    ) -> GraphExec:
        """Make an executable of the graph as it is now.

        `auto_free` frees, at each launch, what the last one allocated and did not free.
        `device_launch` lets kernels launch it. `node_priority` uses the nodes' priorities in the
        place of the stream's. `upload` is a stream to upload it on.
        """
        flags = InstantiateFlags(bool(auto_free), bool(device_launch), bool(node_priority))
        if upload is not None:
            lane_of(upload)
        with self._locked() as state:
            executable = GraphExec(Instance.create(state, flags))
        if upload is not None:
            executable.upload(upload)
        return executable

    def _natives(self) -> tuple[Native, ...]:
        with self._locked() as state:
            held: list[Native] = [state.tree]
            for nested in state.walk():
                held += nested.kept
                held += (native for work in nested.operations.values() for native in work.held)
            return (Kept(held, self._device),)

    def _details(self) -> str:
        state = self._state
        if state is None or state.gone:
            return ""
        return "broken" if state.tree.damage else f"of {len(state.slots)} nodes"
