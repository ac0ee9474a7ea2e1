"""Nodes, as users see them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NoReturn,
    SupportsIndex,
    TypeVar,
    cast,
    overload,
)

import attrs

from ..errors import ClosedError, GraphUpdateError, NotSupportedError
from ..kernels.function import Dim3
from ..operations import params as kinds
from ..operations.callback import Call
from ..operations.kernel import BoundKernel, KernelLike, kernel_attribute, set_kernel_attribute
from ..operations.operation import Operation
from ..operations.params import Params
from ..operations.signals import Record, Wait
from ..operations.transfer import Copy, Fill
from ..resources.device import Device
from ..resources.event import Event
from ..resources.memory import DeviceMemory, MemoryLike, as_memory
from ..runtime import call, require, rt
from ..values import ShapeLike, choice, instance, integer, integers
from . import edges
from .conditions import Condition
from .describe import describe
from .edges import EdgeData
from .race_checks import check_child_update, replace_checked
from .state import GraphState
from .structure import locked, replace_child, state_of
from .tree import Slot

if TYPE_CHECKING:
    import typing_extensions

    from .graph import Graph

    P_co = typing_extensions.TypeVar("P_co", bound=Params, covariant=True, default=Params)
else:
    P_co = TypeVar("P_co")

type ClusterPolicy = Literal["default", "spread", "load_balancing"]
type Revision = Callable[..., Operation]

_POLICIES: tuple[ClusterPolicy, ...] = "default", "spread", "load_balancing"
_OPERATIONS: dict[str, type[Operation]] = {
    operation.kind: operation for operation in (BoundKernel, Call, Copy, Fill, Record, Wait)
}

_SETTINGS = {
    **{"copy": {"dst", "src"}, "fill": {"dst", "value"}},
    **{"call": {"fn"}, "record": {"event"}, "wait": {"event"}},
}


def revision(slot: Slot, device: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Revision:
    """What `update(*args, **kwargs)` makes of the operation of `slot`."""
    if slot.kind not in _OPERATIONS:
        raise NotSupportedError(f"CUDA has no update for this {slot}.")
    if unknown := kwargs.keys() - _SETTINGS.get(slot.kind, kwargs.keys()):
        raise TypeError(f"A {slot.kind} node has no setting {unknown.pop()!r}")
    return lambda old: _OPERATIONS[slot.kind].revised(old, device, *args, **kwargs)


def _with_argument(old: Operation | None, position: int, value: Any) -> Operation:
    return (old if type(old) is BoundKernel else Arguments._known(old)).with_argument(
        position, value
    )


class Arguments(Sequence[object]):
    """A kernel node's arguments. Assigning one checks it and updates the node."""

    __slots__ = ("_read", "_revise")

    def __init__(self, read: Callable[[], Operation | None], revise: Callable[..., None]) -> None:
        self._read, self._revise = read, revise

    @staticmethod
    def _known(operation: Operation | None) -> BoundKernel:
        if not isinstance(operation, BoundKernel):
            raise NotSupportedError("Only a kernel node that cudaflow added has known arguments.")
        return operation

    def __len__(self) -> int:
        return len(self._known(self._read()).args)

    @overload
    def __getitem__(self, index: int) -> object: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[object]: ...
    def __getitem__(self, index: int | slice) -> object:
        return tuple(map(as_memory, self._known(self._read()).args))[index]

    def __setitem__(self, index: int, value: object) -> None:
        self._revise(_with_argument, operator.index(index), value)

    def __repr__(self) -> str:
        return f"Arguments{tuple(self)}"


class Node(Generic[P_co]):  # noqa: UP046  # A type parameter's default needs Python 3.13.
    """A node of a graph, which it keeps alive. One native node has one such object."""

    __slots__ = ("__weakref__", "_graph", "_slot")

    def __init__(self, graph: Graph, slot: Slot) -> None:
        self._graph, self._slot = graph, slot

    @contextlib.contextmanager
    def _locked(self, *others: GraphState) -> Iterator[GraphState]:
        self._check()
        state = self._graph._open()
        with locked(state, *others):
            self._check()
            yield state

    def _check(self) -> None:
        if self.closed:
            cause = "it has been removed" if self._slot.removed else "its graph has been closed"
            raise ClosedError(f"Cannot use {self._slot}: {cause}.")

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def label(self) -> str | None:
        return self._slot.label

    @property
    def kind(self) -> str:
        """Such as "kernel" or "copy"."""
        return self._slot.kind

    @property
    def closed(self) -> bool:
        """Whether it has been removed, or its graph closed."""
        return self._slot.removed or self._graph.closed

    @property
    def handle(self) -> int:
        with self._locked():
            return int(self._slot.handle)

    @property
    def device(self) -> Device:
        return self._graph.device

    @property
    def local_id(self) -> int:
        """Its id within its graph. It needs CUDA 13.1."""
        return int(require("cudaGraphNodeGetLocalId", "13.1", "A node's id")(self.handle))

    @property
    def tools_id(self) -> int:
        """The id that profilers show. It needs CUDA 13.1."""
        return int(require("cudaGraphNodeGetToolsId", "13.1", "A node's id")(self.handle))

    @property
    def params(self) -> P_co:
        with self._locked() as state:
            return cast(P_co, describe(state, self._slot))

    def _neighbours(self, query: Callable[[Any], dict[int, EdgeData]]) -> dict[Node, EdgeData]:
        with self._locked() as state:
            found = query(self._slot.handle).items()
            return {self._graph._node(state.slot_of(handle)): data for handle, data in found}

    @property
    def dependencies(self) -> tuple[Node, ...]:
        """The nodes that it directly waits for."""
        return tuple(self._neighbours(edges.incoming))

    @property
    def dependents(self) -> tuple[Node, ...]:
        """The nodes that directly wait for it."""
        return tuple(self._neighbours(edges.outgoing))

    @property
    def incoming(self) -> tuple[Edge, ...]:
        """The edges from its dependencies, with their data."""
        return tuple(Edge(n, self, data) for n, data in self._neighbours(edges.incoming).items())

    @property
    def outgoing(self) -> tuple[Edge, ...]:
        """The edges to its dependents, with their data."""
        return tuple(Edge(self, n, data) for n, data in self._neighbours(edges.outgoing).items())

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Change what it does, with the arguments of the verb that added it.

        What is left out stays. Executables that already exist do not change.
        """
        self._check()
        self._revise(revision(self._slot, self._graph._device, args, kwargs))

    def _revise(self, revise: Revision, *args: Any) -> None:
        with self._locked() as state:
            operation = revise(state.operations.get(self._slot), *args)
            if not state.tree.is_parallelized:
                state.replace(self._slot, operation)
                return
            try:
                replace_checked(state, self._slot, operation)
            except GraphUpdateError as error:
                error.node = self
                raise

    def _operation(self) -> Operation | None:
        with self._locked() as state:
            return state.operations.get(self._slot)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} belongs to this process, and cannot be pickled or copied")

    def __repr__(self) -> str:
        state = self._graph._state
        operation = state and state.operations.get(self._slot)
        label = "" if self.label is None else f" {self.label!r}"
        detail = ", closed" if self.closed else f": {operation!r}" if operation else ""
        return f"<{type(self).__name__}{label}{detail}>"


@attrs.frozen(weakref_slot=False)
class Edge:
    """`target` waits for `source`. It unpacks as that pair."""

    source: Node
    target: Node
    data: EdgeData = edges.PLAIN

    def __iter__(self) -> Iterator[Node]:
        return iter((self.source, self.target))


type Dependency = Node | tuple[Node, EdgeData]
type After = Dependency | Iterable[Dependency] | None


class KernelNode(Node[kinds.KernelParams]):
    __slots__ = ()

    if TYPE_CHECKING:

        def update(
            self,
            kernel: KernelLike | None = None,
            *args: object,
            grid: ShapeLike = ...,
            block: ShapeLike = ...,
            shared_bytes: SupportsIndex = ...,
            cooperative: bool = ...,
            cluster: ShapeLike | None = ...,
        ) -> None: ...

    @property
    def args(self) -> Arguments:
        self._check()
        return Arguments(self._operation, self._revise)

    def _attribute(self, name: str) -> Any:
        with self._locked():
            return kernel_attribute(self._slot.handle, name)

    def _set_attribute(self, name: str, value: Any) -> None:
        with self._locked() as state:
            # Ours are checked against the kernel, and remembered for later updates.
            if name in ("cooperative", "cluster") and self._slot in state.operations:
                self.update(**{name: value})
            else:
                set_kernel_attribute(self._slot.handle, name, value)

    @property
    def cooperative(self) -> bool:
        return bool(self._attribute("cooperative"))

    @cooperative.setter
    def cooperative(self, value: bool) -> None:
        self._set_attribute("cooperative", bool(value))

    @property
    def priority(self) -> int:
        """Lower is more urgent, and CUDA clamps it. It needs `instantiate(node_priority=True)`."""
        return int(self._attribute("priority"))

    @priority.setter
    def priority(self, value: int) -> None:
        self._set_attribute("priority", integer(value, "priority", -(2**31), 2**31 - 1))

    @property
    def cluster(self) -> Dim3 | None:
        """The blocks in each cluster."""
        cluster: Dim3 | None = self._attribute("cluster")
        return cluster

    @cluster.setter
    def cluster(self, value: ShapeLike | None) -> None:
        sizes = None if value is None else integers(value, "cluster", 1, 2**31 - 1)
        self._set_attribute("cluster", sizes and (*sizes, *(1,) * (3 - len(sizes))))

    @property
    def cluster_policy(self) -> ClusterPolicy:
        return _POLICIES[int(self._attribute("cluster_policy"))]

    @cluster_policy.setter
    def cluster_policy(self, value: ClusterPolicy) -> None:
        code = choice(value, "cluster_policy", {name: i for i, name in enumerate(_POLICIES)})
        self._set_attribute("cluster_policy", rt.cudaClusterSchedulingPolicy(code))

    def copy_attributes_from(self, source: KernelNode) -> None:
        """Take all of another kernel node's attributes."""
        instance(source, "source", KernelNode)._check()
        with self._locked(source._graph._open()) as state:
            if self._slot in state.operations:
                self.update(cooperative=source.cooperative, cluster=source.cluster)
            copy = rt.cudaGraphKernelNodeCopyAttributes
            call("copy attributes to", self._slot, copy, self._slot.handle, source.handle)


class CopyNode(Node[kinds.CopyParams]):
    __slots__ = ()

    if TYPE_CHECKING:

        def update(self, dst: MemoryLike | None = None, src: MemoryLike | None = None) -> None: ...


class FillNode(Node[kinds.FillParams]):
    __slots__ = ()

    if TYPE_CHECKING:

        def update(self, dst: MemoryLike | None = None, value: object = None) -> None: ...


class RecordNode(Node[kinds.EventParams]):
    __slots__ = ()

    if TYPE_CHECKING:

        def update(self, event: Event) -> None: ...


class WaitNode(Node[kinds.EventParams]):
    __slots__ = ()

    if TYPE_CHECKING:

        def update(self, event: Event) -> None: ...


class CallNode(Node[kinds.CallParams]):
    __slots__ = ()

    if TYPE_CHECKING:

        def update(self, fn: Callable[[], object]) -> None: ...


class ChildNode(Node[kinds.ChildParams]):
    __slots__ = ()

    @property
    def child(self) -> Graph:
        """The node's own copy of the graph. Editing it changes the parent."""
        with self._locked() as state:
            return self._graph._nested(state.inner[self._slot][0])

    def update(self, graph: Graph) -> None:
        """Replace the child with a copy of `graph`."""
        with self._locked(source := state_of(graph)) as state:
            try:
                if state.tree.is_parallelized:
                    check_child_update(state, self._slot, source)
            except GraphUpdateError as error:
                error.node = self
                raise
            replace_child(state, self._slot, source)


class _Own(Node[P_co]):
    __slots__ = ()

    def _extra(self, what: str) -> Any:
        with self._locked() as state:
            if self._slot not in state.extras:
                raise NotSupportedError(f"CUDA does not give the {what} of another library's node.")
            return state.extras[self._slot]


class AllocNode(_Own[kinds.AllocParams]):
    __slots__ = ()

    @property
    def memory(self) -> DeviceMemory:
        """The allocation, for the nodes of this graph. They come after this one by themselves."""
        return object.__new__(DeviceMemory)._adopt(self._extra("typed memory"))

    @property
    def freed(self) -> bool:
        """Whether the graph has a free node for it."""
        return bool(self._extra("free node").block.freed)


class ConditionalNode(_Own[kinds.ConditionalParams]):
    __slots__ = ()

    @property
    def condition(self) -> Condition:
        condition: Condition = self._extra("condition")[0]
        return condition

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The graphs that it chooses among or repeats. They belong to the node."""
        with self._locked() as state:
            self._extra("bodies")
            return tuple(map(self._graph._nested, state.inner[self._slot]))


class EmptyNode(Node[kinds.EmptyParams]):
    __slots__ = ()


class FreeNode(Node[kinds.FreeParams]):
    __slots__ = ()


class SemaphoreSignalNode(Node[kinds.SemaphoreParams]):
    __slots__ = ()


class SemaphoreWaitNode(Node[kinds.SemaphoreParams]):
    __slots__ = ()


class OpaqueNode(Node[kinds.OpaqueParams]):
    """A node of a kind that cudaflow does not know."""

    __slots__ = ()


NODE_CLASSES: dict[str, type[Node]] = {
    "alloc": AllocNode,
    "call": CallNode,
    "child": ChildNode,
    "conditional": ConditionalNode,
    "copy": CopyNode,
    "empty": EmptyNode,
    "fill": FillNode,
    "free": FreeNode,
    "kernel": KernelNode,
    "opaque": OpaqueNode,
    "record": RecordNode,
    "semaphore signal": SemaphoreSignalNode,
    "semaphore wait": SemaphoreWaitNode,
    "wait": WaitNode,
}
