"""The interface of all operations, and the one-node executables that run some of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from ..ownership import Lane, Native
from ..runtime import Harmless, call, rt
from ..values import record
from .params import Params

# The runtime functions that add each type of native node, update it, and update it in an
# executable. All three take an operation's `_arguments` last.
_NODE_CALLS = {
    "kernel": ("AddKernelNode", "KernelNodeSetParams", "ExecKernelNodeSetParams"),
    "memcpy": ("AddMemcpyNode1D", "MemcpyNodeSetParams1D", "ExecMemcpyNodeSetParams1D"),
    "memset": ("AddMemsetNode", "MemsetNodeSetParams", "ExecMemsetNodeSetParams"),
    "record": ("AddEventRecordNode", "EventRecordNodeSetEvent", "ExecEventRecordNodeSetEvent"),
    "wait": ("AddEventWaitNode", "EventWaitNodeSetEvent", "ExecEventWaitNodeSetEvent"),
    "host": ("AddHostNode", "HostNodeSetParams", "ExecHostNodeSetParams"),
    "empty": ("AddEmptyNode", "", ""),
}
_ADD, _SET, _SET_IN_EXECUTABLE = (
    {form: names[i] and f"cudaGraph{names[i]}" for form, names in _NODE_CALLS.items()}
    for i in range(3)
)


@record
class Operation:
    """Checked work for one device."""

    # The kind of node that users see.
    kind: ClassVar[str]

    device: int
    # What must outlive the work once it is queued.
    natives: Sequence[Native]

    @classmethod
    def revised(cls, old: Self | None, device: int, /, *args: Any, **kwargs: Any) -> Operation:
        """The operation for a node's `update(...)`. `old` is None for another library's node."""
        raise NotImplementedError

    @property
    def form(self) -> str:
        """The type of its native node, which no update can change."""
        raise NotImplementedError

    @property
    def held(self) -> Sequence[Native]:
        """What must outlive a node of it."""
        return self.natives

    @property
    def params(self) -> Params:
        raise NotImplementedError

    def moved(self, move: Callable[[Any], Any]) -> Operation:
        """The same work on what `move` gives for each operand."""
        return self

    def obstacle(self, old: Self) -> str | None:
        """Why an executable's node that does `old` cannot do this instead."""
        return None

    def enqueue(self, lane: Lane) -> None:
        raise NotImplementedError

    def add_to(self, graph: Any, dependencies: list[Any]) -> Any:
        """Add a native node, and return its handle."""
        return self._apply("add", _ADD, graph, dependencies, len(dependencies))

    def set_on(self, node: Any, old: Self | None) -> None:
        self._apply("update a node to", _SET, node)

    def set_in(self, executable: Any, node: Any) -> None:
        self._apply("update an executable to", _SET_IN_EXECUTABLE, executable, node)

    def _arguments(self) -> tuple[Any, ...]:
        return ()

    def _apply(self, action: str, names: dict[str, str], *leading: Any) -> Any:
        name = names[self.form]
        return name and call(action, self, getattr(rt, name), *leading, *self._arguments())

    def __repr__(self) -> str:
        return f"<{self.kind}: {self.params}>"


class Launcher(Native):
    """A one-node executable. The runtime bindings have no other way to launch a kernel.

    Launches of one executable never overlap, so each lane has its own. Changing its parameters
    does not affect the launches in flight. Instantiation fixes some properties of the kernel, so a
    lane has one executable for each `Geometry.launcher_key`.
    """

    __slots__ = ("_graph", "geometry", "node", "packed")

    @classmethod
    def create(cls, operation: Operation) -> Launcher:
        with Harmless(operation.device):
            launcher = cls(None, operation.device)
            launcher._graph = call("launch", operation, rt.cudaGraphCreate, 0)
            launcher.node = operation.add_to(launcher._graph, [])
            launcher.handle = call("launch", operation, rt.cudaGraphInstantiate, launcher._graph, 0)
        return launcher

    def __init__(self, handle: Any, device: int) -> None:
        super().__init__(handle, device)
        self._graph: Any = None
        self.node: Any = None
        # The kernel launch that it is set up for. Neither keeps an operand alive.
        self.geometry: object = None
        self.packed = b""

    def destroy(self) -> None:
        try:
            if self.handle is not None:
                call("destroy", "a launcher", rt.cudaGraphExecDestroy, self.handle)
        finally:
            if self._graph is not None:
                call("destroy", "a launcher", rt.cudaGraphDestroy, self._graph)
