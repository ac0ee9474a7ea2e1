"""Executables, as users see them."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING, Any, cast

import attrs

from ..errors import GraphUpdateError, NotSupportedError, OwnershipError
from ..operations.operation import Operation
from ..operations.params import Params
from ..ownership import Lane, Native
from ..resources.memory import MemoryLike, as_region
from ..resources.resource import Queue, Resource, StreamLike, lane_of
from ..runtime import call, require, rt
from ..values import instance as checked
from .instance import Instance, InstantiateFlags
from .nodes import Arguments, Node, Revision, revision
from .state import check_one
from .structure import check_copyable, state_of
from .tree import Slot, lock_all

if TYPE_CHECKING:
    from .graph import Graph


@attrs.frozen
class _Upload:
    instance: Instance

    @property
    def natives(self) -> tuple[Native, ...]:
        return (self.instance,)

    def enqueue(self, lane: Lane) -> None:
        self.instance.upload(lane)


class GraphExec(Resource[Instance]):
    """A graph that is ready to launch, from `Graph.instantiate`.

    It has its own labels and operands, so it outlives the graph and ignores later edits of it.
    """

    __slots__ = ("_by_label", "_flags")

    def __init__(self, instance: Instance) -> None:
        super().__init__(checked(instance, "instance", Instance), instance.device)
        self._flags = instance.flags
        self._by_label: dict[str | None, list[Slot]] | None = None

    @property
    def flags(self) -> InstantiateFlags:
        return self._flags

    @property
    def id(self) -> int:
        """The id that profilers show. It needs CUDA 13.1."""
        return int(require("cudaGraphExecGetId", "13.1", "An executable's id")(self._open().handle))

    def _lane(self, stream: StreamLike) -> Lane:
        lane = lane_of(stream)
        if lane.device != self._device:
            raise ValueError(f"{self!r} cannot run on {stream!r}")
        return lane

    def launch(self, stream: StreamLike) -> None:
        """Queue one run. Runs of one executable never overlap."""
        lane = stream._state if isinstance(stream, Queue) else None
        if lane is None or lane.device != self._device:
            lane = self._lane(stream)
        lane.submit(self._state or self._refuse())

    def upload(self, stream: StreamLike) -> None:
        """Move it to the device now, so that the first launch is as quick as the rest."""
        self._lane(stream).submit(_Upload(self._open()))

    def update(self, graph: Graph) -> None:
        """Take the parameters, operands and labels of a graph with the same topology.

        That is far cheaper than instantiating. On a `GraphUpdateError` nothing has changed.
        """
        self._update(graph, None)

    def rebind(self, old: MemoryLike, new: MemoryLike) -> None:
        """Move every use of `old`, views included, to `new`, which has the same shape and dtype.

        Nothing is copied. It raises `GraphUpdateError`, and changes nothing, where a node might use
        `old` unseen, or where two nodes would race on `new`.
        """
        instance = self._open()
        was, now = as_region(old, self._device), as_region(new, self._device)
        if (was.shape, was.dtype) != (now.shape, now.dtype):
            error = ValueError if was.dtype == now.dtype else TypeError
            raise error(f"Cannot rebind {was!r} to {now!r}: the shape and dtype must be the same")
        was.block.check_readable()
        now.block.check_readable()
        if not was.nbytes:
            return
        with instance.tree.lock:
            try:
                instance.rebind(was, now)
            except GraphUpdateError as failure:
                failure.node = ExecNode(self, cast(Slot, failure.node))
                raise

    def _update(self, graph: Graph, child: Slot | None) -> None:
        instance, source = self._open(), state_of(graph)
        with lock_all(instance.tree, source.tree):
            source.check()
            if child is not None:
                instance.check_addressable(child)
            if child is not None or source.role != "root":
                check_copyable(source, "update from")
            try:
                instance.update(source, child)
            except GraphUpdateError as error:
                error.node = graph._locate(error.node) if isinstance(error.node, Slot) else None
                raise
            self._by_label = None

    def __getitem__(self, key: Node | str) -> ExecNode:
        """This executable's version of a node, nested ones included."""
        instance = self._open()
        if isinstance(key, Node):
            key._check()
            if (slot := instance.target(key._slot)) is None:
                raise OwnershipError(f"{key!r} is not one of the nodes that {self!r} was made of.")
            return ExecNode(self, slot)
        if not isinstance(key, str):
            raise TypeError(f"An executable takes a node or a label, not {type(key).__name__}")
        found = self._labelled(key)
        check_one(key, len(found))
        return ExecNode(self, found[0])

    def __contains__(self, key: object) -> bool:
        if isinstance(key, Node):
            return self._open().target(key._slot) is not None
        return isinstance(key, str) and bool(self._labelled(key))

    def _labelled(self, key: str) -> list[Slot]:
        instance = self._open()
        if (by_label := self._by_label) is None:
            with instance.tree.lock:
                by_label = collections.defaultdict(list)
                for slot, label in instance.labels.items():
                    by_label[label].append(slot)
                self._by_label = by_label
        return by_label.get(key, [])

    def _natives(self) -> tuple[Native, ...]:
        return (self._open(),)

    def _details(self) -> str:
        return f"of {len(self._state.labels)} nodes" if self._state else ""


class ExecNode:
    """One node of an executable. A change counts from the next launch; the graph keeps its own."""

    __slots__ = ("_executable", "_slot")

    def __init__(self, executable: GraphExec, slot: Slot) -> None:
        self._executable, self._slot = executable, slot

    @property
    def label(self) -> str | None:
        return self._executable._open().labels[self._slot]

    @property
    def kind(self) -> str:
        return self._slot.kind

    @property
    def params(self) -> Params:
        if (operation := self._operation()) is None:
            raise NotSupportedError(f"CUDA does not describe an executable's {self._slot}.")
        return operation.params

    @property
    def args(self) -> Arguments:
        return Arguments(self._operation, self._revise)

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Change what it does, with the arguments of the node's own `update`."""
        if self.kind == "child":
            self._update_child(*args, **kwargs)
        else:
            self._revise(revision(self._slot, self._executable._device, args, kwargs))

    def _update_child(self, graph: Graph) -> None:
        self._executable._update(graph, self._slot)

    def _operation(self) -> Operation | None:
        instance = self._executable._open()
        with instance.tree.lock:
            return instance.operations.get(self._slot)

    def _revise(self, revise: Revision, *args: Any) -> None:
        instance, slot = self._executable._open(), self._slot
        with instance.tree.lock:
            instance.check_addressable(slot)
            try:
                instance.replace(slot, revise(instance.operations.get(slot), *args))
            except GraphUpdateError as error:
                error.node = self
                raise

    @property
    def enabled(self) -> bool:
        """Whether it runs. Only kernel, copy and fill nodes can be disabled."""
        instance, slot = self._executable._open(), self._slot
        with instance.tree.lock:
            if slot.form != "kernel":
                return slot not in instance.disabled_transfers
            instance.check_addressable(slot)
            get = rt.cudaGraphNodeGetEnabled
            return bool(call("inspect", slot, get, instance.handle, slot.handle))

    @enabled.setter
    def enabled(self, value: bool) -> None:
        instance, slot = self._executable._open(), self._slot
        if slot.kind not in ("kernel", "copy", "fill"):
            raise NotSupportedError(
                f"CUDA can disable only kernel, copy and fill nodes, not {slot}."
            )
        with instance.tree.lock:
            instance.check_addressable(slot)
            try:
                instance.set_enabled(slot, bool(value))
            except GraphUpdateError as error:
                error.node = self
                raise

    def __repr__(self) -> str:
        return f"<{self._slot} of {self._executable!r}>"
