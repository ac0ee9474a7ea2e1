"""The native graph, and the small records that identify what is in it."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from ..errors import BrokenError, CaptureError, ClosedError, OwnershipError
from ..locks import Lock
from ..ownership import Lane, Native, Peers, Tether
from ..runtime import call, rt

_serials = itertools.count()


class Tree(Native):
    """A native graph with everything nested in it.

    It holds no operands. An executable needs it for its node handles, and must not thereby keep
    what it has stopped using.
    """

    __slots__ = (
        *("_tethered", "abandoned", "capturing", "closed", "damage"),
        *("dump", "edges_go_forward", "executables", "is_lent", "key", "lock", "owner"),
        *("access_index", "is_parallelized"),
    )

    def __init__(self, handle: Any, device: int, owner: object = None) -> None:
        """Own `handle`, or borrow it from `owner`."""
        super().__init__(handle, device)
        self.owner = owner
        # CUDA needs the calls on one graph to be serialised.
        self.lock = Lock(reentrant=True)
        # Identifies it without keeping it alive.
        self.key = object()
        self.closed = False
        # Why it is broken, and whether destroying it could crash.
        self.damage: str | None = None
        self.abandoned = False
        # The stream that is capturing into it.
        self.capturing: Lane | None = None
        # Whether every edge is known to lead to a newer node, so that another closes no cycle.
        self.edges_go_forward = owner is None
        # For the graph of another library's capture: whether that is still open.
        self.is_lent: Callable[[], bool] | None = None
        # The `id` of each executable that exists for it, open or not.
        self.executables: set[int] = set()
        # What its DOT dump says of the nodes that CUDA will not describe otherwise.
        self.dump: dict[int, str] = {}
        # Whether it has nodes from `parallelize`, whose edges fit only their operands of that time.
        self.is_parallelized = False
        # The `Uses` that checks updates for races. A change of the topology discards it.
        self.access_index: Any = None
        self._tethered: set[Native] | None = None

    def check(self) -> None:
        """Raise unless the native graph may be touched."""
        if self.damage is not None:
            raise BrokenError(f"The graph is broken: {self.damage}.")
        if self.closed:
            raise ClosedError("Cannot use the graph: it has been closed.")
        if self.is_lent and not self.is_lent():
            raise ClosedError("Cannot use the graph: the other library's capture has ended.")
        if (lane := self.capturing) is not None:
            _, status = rt.cudaStreamIsCapturing(lane.handle)
            if status == rt.cudaStreamCaptureStatus.cudaStreamCaptureStatusInvalidated:
                refuse_invalidated()

    def check_settled(self, action: str) -> None:
        self.check()
        if self.capturing is not None:
            raise CaptureError(f"Cannot {action} a graph until the capture into it has ended.")

    def share(self, natives: Iterable[Native]) -> None:
        """If the graph is borrowed, its owner may launch it at any time: hold `natives` for it."""
        if self.owner is None:
            return
        if self._tethered is None:
            held: set[Native] = set()
            Tether(self.handle, self.device, held.clear)
            self._tethered = held
        for native in natives:
            native.expose()
            self._tethered.add(native)

    def destroy(self) -> None:
        if self.owner is None and not self.abandoned:
            call("destroy", "a graph", rt.cudaGraphDestroy, self.handle)
        self.owner = self._tethered = None


def lock_all(*trees: Tree) -> contextlib.ExitStack:
    """Lock graphs in an order that two threads cannot disagree on."""
    with contextlib.ExitStack() as stack:
        for tree in sorted(trees, key=id):
            tree.lock.acquire()
            stack.callback(tree.lock.release)
        return stack.pop_all()


def refuse_invalidated() -> NoReturn:
    raise CaptureError(
        "The capture has been invalidated by other code, which synchronized, allocated or freed "
        "during it."
    )


class Slot:
    """The identity of one native node. CUDA reuses a removed node's handle at once."""

    __slots__ = ("form", "handle", "kind", "label", "node", "removed", "serial", "state", "top")

    def __init__(self, handle: Any, kind: str, form: str, label: str | None, state: Any):
        self.handle = handle
        # The kind that users see, and the type of the native node.
        self.kind = kind
        self.form = form
        self.label = label
        # The node of the outermost graph that it is nested in.
        self.top: Slot | None = state.top
        self.state: weakref.ref[Any] = weakref.ref(state)
        self.serial = next(_serials)
        self.removed = False
        self.node: weakref.ref[Any] | None = None

    def __str__(self) -> str:
        return f"{self.kind} node" + ("" if self.label is None else f" {self.label!r}")


class GraphBound:
    """Mixed into the natives that have a meaning in one graph only."""

    __slots__ = ()

    tree_key: object

    def refuse(self) -> NoReturn:
        raise OwnershipError(f"{self} can be used only by the nodes of the graph that made it.")

    def before_use(self, lane: Lane, peers: Peers) -> None:
        self.refuse()
