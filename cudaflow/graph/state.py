"""What cudaflow knows about one graph, and the edits that keep it true to the native one."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from ..errors import ClosedError, CudaError, LabelError, NotSupportedError, OwnershipError
from ..operations.operation import Operation
from ..ownership import Native
from ..resources.blocks import Block
from ..runtime import NAMES_CONDITIONALS, OnDevice, call, is_current, rt
from . import dump, edges
from .edges import PLAIN, EdgeData
from .tree import GraphBound, Slot, Tree

type Role = Literal["root", "body", "child"]
type Dependencies = dict[Slot, EdgeData]

# The kind and form of each cudaGraphNodeType that cudaflow knows.
_NODE_TYPES: dict[int | None, tuple[str, str]] = {
    **{0: ("kernel", "kernel"), 1: ("copy", "memcpy"), 2: ("fill", "memset"), 3: ("call", "host")},
    **{
        code: (kind, kind)
        for code, kind in enumerate(
            ("child", "empty", "wait", "record", "semaphore signal", "semaphore wait"), start=4
        )
    },
    **{10: ("alloc", "alloc"), 11: ("free", "free"), 13: ("conditional", "conditional")},
}
_BODY_KINDS = "kernel", "empty", "child", "fill", "copy", "conditional"


class GraphBlock(GraphBound, Block):
    """The memory of an allocation node, which exists only while the graph runs."""

    __slots__ = ("freed", "slot", "tree_key", "users")

    space = "device"
    pooled = True

    def __init__(self, address: int, nbytes: int, tree: Tree, slot: Slot) -> None:
        super().__init__(address, nbytes, tree.device)
        self.guarded = True
        self.tree_key, self.slot = tree.key, slot
        self.freed = False
        # The outermost nodes that use it.
        self.users: Dependencies = {}

    def check_readable(self) -> None:
        self.refuse()

    def __str__(self) -> str:
        return f"The memory of {self.slot}"


class GraphState:
    """A graph's nodes, and what each one does and holds.

    Callers hold `tree.lock`, and have called `check`. Nothing here refers to the user's `Graph`
    and `Node` objects strongly, so dropping those releases everything without the collector.
    """

    def __init__(
        self,
        tree: Tree,
        handle: Any,
        role: Role = "root",
        parent: GraphState | None = None,
        slot: Slot | None = None,
    ) -> None:
        self.tree, self.handle, self.role = tree, handle, role
        self._parent = None if parent is None else weakref.ref(parent)
        self.top: Slot | None = slot and (slot.top or slot)
        self.in_body: bool = role == "body" or bool(parent and parent.in_body)
        self.slots: dict[int, Slot] = {}
        self.operations: dict[Slot, Operation] = {}
        self.inner: dict[Slot, tuple[GraphState, ...]] = {}
        # An allocation node's region, a free node's block, a conditional's condition and kind.
        self.extras: dict[Slot, Any] = {}
        # One table for a graph and all that is nested in it.
        self._labels: dict[str, dict[Slot, None]] = parent._labels if parent else {}
        self.kept: list[Native] = []
        # Why only its owner can run it rightly.
        self.refusal: str | None = None
        # Whether a framework frees the allocations that its nodes leave, as PyTorch's
        # cudaMallocAsync back end does.
        self.has_framework_allocations = False
        self.conditions: dict[Any, None] = {}
        self.kinds_seen: set[str] = set()
        self.gone = False
        self.wrapper: weakref.ref[Any] | None = None

    def __enter__(self) -> GraphState:
        self.tree.lock.__enter__()
        try:
            self.check()
        except BaseException:
            self.tree.lock.release()
            raise
        return self

    # Built-in functions only, so that Ctrl-C cannot leave the lock held.
    __exit__ = property(operator.attrgetter("tree.lock.__exit__"))

    def check(self) -> None:
        self.tree.check()
        if self.gone:
            raise ClosedError("Cannot use the graph: the node that held it has been removed.")

    def walk(self) -> Iterator[GraphState]:
        """This graph and every one nested in it."""
        pending = [self]
        while pending:
            yield (state := pending.pop())
            for nested in state.inner.values():
                pending += nested

    def _lineage(self) -> list[GraphState]:
        """This graph and those that it is nested in, outermost last."""
        lineage = [self]
        while (parent := lineage[-1]._parent) and (state := parent()):
            lineage.append(state)
        return lineage

    @property
    def root(self) -> GraphState:
        return self._lineage()[-1]

    def sees(self, condition: object) -> bool:
        return any(condition in state.conditions for state in self._lineage())

    def labelled(self, label: str) -> list[Slot]:
        """The nodes with `label`, here or nested."""
        found = self._labels.get(label, ())
        return [slot for slot in found if self.top is None or self in slot.state()._lineage()]  # type: ignore[union-attr]

    @property
    def has_memory_nodes(self) -> bool:
        return "alloc" in self.kinds_seen or "free" in self.kinds_seen

    @property
    def uncopyable_part(self) -> str | None:
        """What stops CUDA from copying this graph, and from instantiating it twice."""
        if self.has_memory_nodes:
            return "allocation or free nodes"
        conditional = self.conditions or "conditional" in self.kinds_seen
        return "conditions or conditional nodes" if conditional else None

    # Adding

    def check_kind(self, kind: str, operation: Operation | None = None) -> None:
        """State CUDA's rules for nested graphs now. It would only fail at instantiation."""
        if self.role == "root":
            return
        if self.role == "child" and kind in ("conditional", "alloc", "free"):
            raise NotSupportedError(f"CUDA allows no {kind} node in a child graph.")
        if self.in_body and kind not in _BODY_KINDS:
            raise NotSupportedError(
                f"CUDA allows no {kind} node in the body of a conditional: only "
                f"{', '.join(_BODY_KINDS[:-1])} and {_BODY_KINDS[-1]} nodes."
            )
        if operation and self.in_body:
            check_not_pageable(operation, "the body of a conditional")

    def check_nodes(self, slots: Iterable[Slot]) -> None:
        """Apply those rules to nodes that other code has captured."""
        for slot in slots if self.role != "root" else ():
            if slot.kind != "opaque":
                self.check_kind(slot.kind, self.operations.get(slot))

    def add(self, operation: Operation, after: Dependencies, label: str | None) -> Slot:
        if self.top is not None:
            self.check_kind(operation.kind, operation)
        blocks: list[GraphBlock] = []
        for native in operation.natives:
            if native.guarded:
                blocks = self._admit(operation, after if self.top is None else None)
                break
        slot = self.insert(operation.kind, operation.form, operation.add_to, after, label)
        self._assign(slot, operation, blocks)
        return slot

    def insert(
        self,
        kind: str,
        form: str,
        create: Callable[[Any, list[Any]], Any],
        after: Dependencies,
        label: str | None,
    ) -> Slot:
        """Add the node that `create(graph, dependencies)` makes."""
        if label is not None:
            check_label(label)
        before, has_data = [], False
        for source, data in after.items():
            before.append(source.handle)
            if data is not PLAIN and data != PLAIN:
                edges.check_edge_data(data, source.form, form)
                has_data = True
        # Edges with data are added afterwards, and their order matters to a later update.
        if is_current(self.tree.device):
            handle = create(self.handle, [] if has_data else before)
        else:
            with OnDevice(self.tree.device):
                handle = create(self.handle, [] if has_data else before)
        slot = self._enter(handle, kind, form, label)
        if has_data:
            for source, data in after.items():
                self._link(rt.cudaGraphAddDependencies, source, slot, data)
        return slot

    def _enter(self, handle: Any, kind: str, form: str, label: str | None) -> Slot:
        slot = self.slots[int(handle)] = Slot(handle, kind, form, label, self)
        self.kinds_seen.add(kind)
        self.tree.access_index = None
        if label is not None:
            self._labels.setdefault(label, {})[slot] = None
        return slot

    def _admit(
        self, operation: Operation, after: Dependencies | None, user: Slot | None = None
    ) -> list[GraphBlock]:
        """Check what `operation` uses of graphs, and order it after the allocations.

        A new outermost node gets them in `after`. Any other needs an edge to its outermost node.
        """
        blocks: list[GraphBlock] = []
        for native in operation.natives:
            if not (native.guarded and isinstance(native, GraphBound)):
                continue
            if native.tree_key is not self.tree.key:
                native.refuse()
            if isinstance(native, GraphBlock):
                blocks.append(native)
        outermost = self.top or user
        for block in blocks:
            if outermost in block.users:
                continue
            if block.freed:
                raise OwnershipError(f"{block} cannot be used: its free node has been added.")
            if after is not None:
                after.setdefault(block.slot, PLAIN)
            elif outermost and not edges.edge_between(
                int(block.slot.handle), int(outermost.handle)
            ):
                self.root.add_edge(block.slot, outermost, PLAIN)
        return blocks

    def _assign(self, slot: Slot, operation: Operation, blocks: list[GraphBlock]) -> None:
        self.operations[slot] = operation
        for block in blocks:
            block.users[slot.top or slot] = PLAIN
        if self.tree.owner is not None:
            self.tree.share(operation.held)

    # Changing

    def replace(self, slot: Slot, operation: Operation) -> None:
        if reason := form_change(slot, operation):
            raise ValueError(f"Cannot update {slot}: {reason}. Remove it and add another.")
        self.check_kind(slot.kind, operation)
        blocks = self._admit(operation, None, slot)
        with OnDevice(self.tree.device):
            operation.set_on(slot.handle, self.operations.get(slot))
        self._assign(slot, operation, blocks)

    def add_edge(self, source: Slot, target: Slot, data: EdgeData) -> None:
        edges.check_edge_data(data, source.form, target.form)
        start, end = int(source.handle), int(target.handle)
        # CUDA would take the edge, and fail at instantiation with a bare InvalidValue.
        goes_forward = self.tree.edges_go_forward and source.serial < target.serial
        if not goes_forward and (path := edges.find_path(end, start)):
            names = [str(self.slot_of(handle)) for handle in (*path, end)]
            names[10:-10] = [f"({len(names) - 20} more)"] if len(names) > 20 else []
            raise ValueError(f"The edge would close a cycle: {' -> '.join(names)}")
        if edges.edge_between(start, end) is not None:
            raise ValueError(f"There is already an edge from {source} to {target}")
        self.link(source, target, data)

    def link(self, source: Slot, target: Slot, data: EdgeData) -> None:
        """Add an edge that is known to be new, and to close no cycle."""
        self._link(rt.cudaGraphAddDependencies, source, target, data)
        self.tree.edges_go_forward &= source.serial < target.serial

    def remove_edge(self, source: Slot, target: Slot, data: EdgeData | None) -> None:
        self._check_removable("an edge")
        actual = edges.edge_between(int(source.handle), int(target.handle))
        if actual is None:
            raise ValueError(f"There is no edge from {source} to {target}")
        if data not in (None, actual):
            raise ValueError(f"The edge from {source} to {target} has {actual}, not {data}")
        self._link(rt.cudaGraphRemoveDependencies, source, target, actual)

    def _link(self, function: Callable[..., Any], a: Slot, b: Slot, data: EdgeData) -> None:
        self.tree.access_index = None
        ends = [a.handle], [b.handle], edges.to_native([data])
        call("change an edge of", b, function, self.handle, *ends, 1)

    def remove(self, slot: Slot) -> None:
        self._check_removable("a node")
        if slot.kind == "conditional" and slot in self.extras and self.extras[slot][0]._is_a_blocks:
            raise NotSupportedError(
                f"CUDA cannot remove the condition that a block made for {slot}, nor instantiate "
                "a graph with an unused one. Capture the graph again without the block."
            )
        call("remove", slot, rt.cudaGraphDestroyNode, slot.handle)
        self._forget(slot)

    def _check_removable(self, what: str) -> None:
        self.tree.check_settled(f"remove {what} from")
        if self.has_memory_nodes:
            raise NotSupportedError(
                f"CUDA cannot remove {what} from a graph that has allocation or free nodes."
            )

    def _forget(self, slot: Slot) -> None:
        slot.removed = True
        del self.slots[int(slot.handle)]
        self.operations.pop(slot, None)
        self.tree.dump.pop(int(slot.handle), None)
        self._forget_label(slot)
        if slot.kind == "conditional" and slot in self.extras:
            self.extras.pop(slot)[0]._native.slot = None
        self.drop_inner(slot)

    def _forget_label(self, slot: Slot) -> None:
        if slot.label is not None:
            del self._labels[slot.label][slot]
            if not self._labels[slot.label]:
                del self._labels[slot.label]

    def drop_inner(self, slot: Slot) -> None:
        """Forget the graphs nested in `slot`, which CUDA has destroyed."""
        for nested in self.inner.pop(slot, ()):
            for state in list(nested.walk()):
                for inside in state.slots.values():
                    inside.removed = True
                    if inside.kind == "conditional" and inside in state.extras:
                        state.extras[inside][0]._native.slot = None
                state.clear()
        self.tree.dump.clear()
        self.tree.access_index = None

    def check_runnable(self) -> None:
        if self.refusal:
            raise NotSupportedError(self.refusal)

    def keep(self, natives: Sequence[Native]) -> None:
        self.kept += natives
        self.tree.share(natives)

    def release_operands(self) -> None:
        """Let go of what this graph, not counting nested ones, holds. It will never run again."""
        self.operations.clear()
        self.kept.clear()

    def clear(self) -> None:
        self.gone = True
        self.tree.access_index = None
        self.release_operands()
        for slot in self.slots.values():
            self._forget_label(slot)
        for table in self.slots, self.inner, self.extras:
            table.clear()

    # Nodes that others have added

    def slot_of(self, handle: int) -> Slot:
        """The slot for a node of this graph, which another library may have added."""
        return self.slots.get(handle) or self._discover(handle)

    def _discover(self, handle: int) -> Slot:
        self.tree.edges_go_forward = False
        code = node_type(handle)
        kind, form = _NODE_TYPES.get(code, ("opaque", "opaque"))
        may_be_conditional = code is None and not NAMES_CONDITIONALS
        if may_be_conditional and dump.CONDITIONAL.search(dump.dumped(self.tree, handle)):
            kind = form = "conditional"
        slot = self._enter(rt.cudaGraphNode_t(handle), kind, form, None)
        if kind == "child":
            self.attach_child(slot).refresh()
        return slot

    def attach_child(self, slot: Slot) -> GraphState:
        handle = call("inspect", slot, rt.cudaGraphChildGraphNodeGetGraph, slot.handle)
        child = GraphState(self.tree, handle, "child", self, slot)
        self.inner[slot] = (child,)
        return child

    def refresh(self) -> list[Slot]:
        """The nodes that the native graph has now, in the order of their creation."""
        handles = edges.node_handles(rt.cudaGraphGetNodes, self.handle)
        known = self.slots
        slots = [known.get(handle) or self._discover(handle) for handle in handles]
        if len(slots) < len(self.slots):
            for handle in self.slots.keys() - handles:
                self._forget(self.slots[handle])
        return slots

    def added_since(self, count: int) -> list[Slot]:
        """The nodes after the first `count`, at a cost that follows their number."""
        if edges.count(rt.cudaGraphGetNodes, self.handle) != len(self.slots):
            self.refresh()
        newest = itertools.islice(reversed(self.slots.values()), max(len(self.slots) - count, 0))
        return list(newest)[::-1]

    def roots(self) -> list[Slot]:
        """In the order of their creation, which CUDA's own list loses when edges change."""
        handles = set(edges.node_handles(rt.cudaGraphGetRootNodes, self.handle))
        return [slot for slot in self.refresh() if int(slot.handle) in handles]

    def mirror(self, source: GraphState) -> dict[Slot, Slot]:
        """Take over what `source` knows, since CUDA has made this graph a copy of it."""
        twins: dict[Slot, Slot] = {}
        pending = [(source, self)]
        while pending:
            original, copy = pending.pop()
            copy.kept += original.kept
            copy.refusal = original.refusal
            # A copy lists its nodes in the original's order.
            handles = edges.node_handles(rt.cudaGraphGetNodes, copy.handle)
            for slot, handle in zip(original.refresh(), handles, strict=True):
                twin = copy._enter(rt.cudaGraphNode_t(handle), slot.kind, slot.form, slot.label)
                twins[slot] = twin
                if slot in original.operations:
                    copy._assign(twin, original.operations[slot], [])
                if slot.kind == "child":
                    pending.append((original.inner[slot][0], copy.attach_child(twin)))
            self.tree.share(copy.kept)
        self.tree.edges_go_forward &= source.tree.edges_go_forward
        self.tree.is_parallelized |= source.tree.is_parallelized
        return twins


def node_type(handle: Any) -> int | None:
    """Its cudaGraphNodeType, or None if the runtime has no name for it."""
    try:
        return int(call("inspect", "a node", rt.cudaGraphNodeGetType, handle))
    except CudaError as error:
        if error.code == rt.cudaError_t.cudaErrorUnknown:
            return None
        raise
    except ValueError:
        return None  # The bindings' enum lacks the value.


def check_not_pageable(operation: Operation, where: str) -> None:
    if any(isinstance(n, Block) and n.space == "pageable" for n in operation.natives):
        raise NotSupportedError(
            f"CUDA allows no copy with a NumPy array in {where}: use PinnedMemory."
        )


def form_change(slot: Slot, operation: Operation) -> str | None:
    """Why `operation` needs another type of native node than `slot` has."""
    if operation.form == slot.form:
        return None
    if "empty" in (operation.form, slot.form):
        return "its size cannot change to or from zero"
    return "a fill cannot change between elements of 1, 2 or 4 bytes and other ones"


def check_label(label: object) -> None:
    if label is not None and not isinstance(label, str):
        raise TypeError(f"label must be a str, not {type(label).__name__}")


def check_one(label: str, matches: int) -> None:
    if matches != 1:
        problem = f"{matches} nodes have" if matches else "No node has"
        raise LabelError(f"{problem} the label {label!r}.")
