"""A native executable, and the operands that it holds through every update."""

from __future__ import annotations

import collections
import contextlib
import gc
from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

import attrs

from ..errors import (
    BrokenError,
    ClosedError,
    GraphUpdateError,
    InvalidValueError,
    NotSupportedError,
)
from ..locks import Lock
from ..operations.callback import Call
from ..operations.footprint import Footprint, footprint, is_scalar_change
from ..operations.operation import Operation
from ..operations.transfer import Copy, Fill
from ..ownership import CallOrigin, CallRequest, Holder, Lane, Native, drain, make_room
from ..resources.addresses import get_foreign_work
from ..resources.blocks import Region
from ..runtime import Harmless, OnDevice, call, failure, is_current, rt
from .access_index import Uses, get_node_footprint
from .describe import allocated_address
from .native_transfer import NativeTransfer, read_transfer
from .pairing import Outline, mismatch, outline, pair
from .placeholders import Placeholders, Transfer
from .race_checks import check_node_updates
from .rebinding import plan_rebind
from .state import GraphBlock, GraphState, check_not_pageable, form_change
from .tree import GraphBound, Slot

_NOT_LINEAR = "a foreign copy or fill must be one-dimensional, and must not use a CUDA array"


@attrs.frozen
class InstantiateFlags:
    auto_free: bool = False
    device_launch: bool = False
    node_priority: bool = False


def _holdable(natives: Sequence[Native]) -> Iterator[Native]:
    return (n for n in natives if not (n.guarded and isinstance(n, GraphBound)))


def _check_instantiable(state: GraphState, flags: InstantiateFlags) -> None:
    state.tree.check_settled("instantiate")
    state.check_runnable()
    if state.role != "root":
        raise NotSupportedError(f"CUDA cannot instantiate a {state.role} graph on its own.")
    for nested in state.walk():
        for condition in nested.conditions:
            if condition._native.slot is None:
                raise InvalidValueError(
                    f"Every condition must drive a conditional node, and {condition!r} does not."
                )
    if flags.device_launch:
        kinds = {slot.kind for nested in state.walk() for slot in nested.slots.values()}
        if flags.auto_free or not kinds or kinds - {"kernel", "copy", "fill", "child"}:
            raise NotSupportedError(
                "device_launch needs a graph of kernel, copy, fill and child nodes, at least one, "
                "and cannot be combined with auto_free."
            )
        for nested in state.walk():
            for operation in nested.operations.values():
                check_not_pageable(operation, "a graph for device launch")


def _check_sole(state: GraphState) -> None:
    tree, part = state.tree, state.uncopyable_part
    # A closed one lasts until its launches are over, and a forgotten one until it is collected.
    for collect in (False, True):
        if part and tree.executables:
            if collect:
                gc.collect()
            drain(lambda native: id(native) in tree.executables)
    if part and tree.executables:
        raise NotSupportedError(
            f"CUDA allows one executable at a time for a graph that has {part}: close the other."
        )


class Instance(Holder):
    """CUDA addresses its nodes by those of the graph that it was instantiated from, for ever.

    So the tables here have those slots as keys, and `target` leads to them from a later graph's.
    """

    __slots__ = (
        *("_kept", "_launched", "_lock", "_uses", "outline", "_unfreed", "flags", "labels"),
        *("_sources", "_stalls", "_targets", "operations", "tree"),
        *("_is_parallelized", "_native_footprints", "_native_transfers", "_placeholders"),
        *("_call_requests", "disabled_transfers"),
    )

    @classmethod
    def create(cls, state: GraphState, flags: InstantiateFlags) -> Instance:
        """The caller holds the graph's lock."""
        structure = outline(state)
        _check_instantiable(state, flags)
        _check_sole(state)
        make_room()
        auto_free = flags.auto_free or state.has_framework_allocations
        bits = auto_free | flags.device_launch << 2 | flags.node_priority << 3
        with Harmless(state.tree.device):
            handle = call("instantiate", "a graph", rt.cudaGraphInstantiate, state.handle, bits)
        instance = cls(handle, state, flags, structure)
        instance._take(state, {slot: slot for n in state.walk() for slot in n.slots.values()}, None)
        instance._unfreed = _unfreed(state)
        return instance

    def __init__(self, handle: Any, state: GraphState, flags: InstantiateFlags, structure: Outline):
        self._stalls = flags.device_launch or "conditional" in state.kinds_seen
        super().__init__(handle, state.tree.device)
        self.tree, self.flags, self.outline = state.tree, flags, structure
        self.tree.executables.add(id(self))
        self._lock = Lock()
        self.operations: dict[Slot, Operation] = {}
        self._targets: dict[Slot, Slot] = {}
        self._sources: dict[Slot, Slot] = {}
        self.labels: dict[Slot, str | None] = {}
        # What the graph kept besides its operands: for the whole of it, and for updated children.
        self._kept: dict[Slot | None, list[Native]] = {}
        self._unfreed: list[int] = []
        self._launched = False
        self._uses: Uses | None = None
        self._is_parallelized = False
        # For the nodes with no operation. The graph may change or close, so these are copies.
        self._native_footprints: dict[Slot, Footprint] = {}
        self._native_transfers: dict[Slot, NativeTransfer] = {}
        # The disabled nodes other than kernel nodes, whose state CUDA has.
        self.disabled_transfers: set[Slot] = set()
        self._placeholders = Placeholders()
        self._call_requests: dict[Slot, CallRequest] = {}

    # As work for a lane

    @property
    def natives(self) -> tuple[Native, ...]:
        return (self,)

    def enqueue(self, lane: Lane) -> None:
        with self._lock:
            if self._unfreed and self._launched and not self.flags.auto_free:
                raise InvalidValueError(
                    "The last launch left an allocation of this graph unfreed. Add a free node "
                    "for it, or instantiate with auto_free=True."
                )
            for request in self._call_requests.values():
                request.origins.append(CallOrigin(lane.root_timeline))
            (error,) = rt.cudaGraphLaunch(self.handle, lane.handle)
            if error:
                for request in self._call_requests.values():
                    request.origins.pop()
                raise failure(error, rt.cudaGraphLaunch, "launch an executable on", lane)
            self._launched = True

    def upload(self, lane: Lane) -> None:
        with self._lock:
            call("upload an executable on", lane, rt.cudaGraphUpload, self.handle, lane.handle)

    # Updates

    def check_addressable(self, slot: Slot) -> None:
        """The caller holds `tree.lock`."""
        tree = self.tree
        if tree.damage is not None:
            raise BrokenError(f"The executable's graph is broken: {tree.damage}.")
        if tree.capturing is not None and not tree.closed:
            tree.check()
        if slot.removed:
            raise ClosedError(
                f"Cannot change {slot} in the executable: CUDA needs it to be still in the graph "
                "that was instantiated."
            )

    def replace(self, slot: Slot, operation: Operation) -> None:
        """The caller holds `tree.lock`, and has called `check_addressable`."""
        old = self.operations.get(slot)
        if (
            old
            and old.natives
            and old.natives is operation.natives
            and (not (self._uses or self._is_parallelized) or is_scalar_change(old, operation))
            and is_current(self.device)
        ):
            # Only a number has changed, so there is nothing to check, hold or drop.
            with self._lock:
                operation.set_in(self.handle, slot.handle)
            self.operations[slot] = operation
            return
        self._check_change(slot, operation)
        if self._is_parallelized:
            self._check_races({slot: footprint(operation)})
        with self._lock, OnDevice(self.device):
            self._apply(slot, operation)

    def rebind(self, old: Region, new: Region) -> None:
        """The caller holds `tree.lock`. A launch sees all of the change or none."""
        changes = plan_rebind(self._get_access_index(), self.operations, old, new)
        for slot, operation in changes.items():
            self.check_addressable(slot)
            self._check_change(slot, operation)
        with self._lock, OnDevice(self.device), contextlib.ExitStack() as undo:
            for slot, operation in changes.items():
                previous = self.operations[slot]
                self._apply(slot, operation)
                undo.callback(self._apply, slot, previous)
            undo.pop_all()

    def _get_footprint(self, slot: Slot) -> Footprint:
        operation = self.operations.get(slot)
        return self._native_footprints[slot] if operation is None else footprint(operation)

    def _get_access_index(self) -> Uses:
        if self._uses is None:
            self._uses = Uses(self.outline, {s: self._get_footprint(s) for s in self.labels})
        return self._uses

    def _check_races(self, changes: dict[Slot, Footprint], scope: Outline | None = None) -> None:
        check_node_updates(self._get_access_index(), changes, "executable", scope)

    def _check_change(self, slot: Slot, operation: Operation) -> None:
        old = self.operations.get(slot)
        if reason := form_change(slot, operation) or (old and operation.obstacle(old)):
            raise mismatch(reason, slot)
        if slot.top and slot.top.kind == "conditional":
            check_not_pageable(operation, "the body of a conditional")
        if self.flags.device_launch:
            check_not_pageable(operation, "a graph for device launch")
        for native in operation.natives:
            if native.guarded and isinstance(native, GraphBound):
                self._check_bound(native, slot, old)

    def _apply(self, slot: Slot, operation: Operation) -> None:
        if slot in self.disabled_transfers and slot.form != "empty":
            try:
                self._placeholders.set_placeholder(self, slot, cast(Copy | Fill, operation))
            except NotSupportedError as error:
                raise mismatch("CUDA does not allow this change", slot) from error
        else:
            self._set_params(slot, operation)
        self._exchange(slot, operation)

    def _set_params(self, slot: Slot, operation: Operation | NativeTransfer) -> None:
        try:
            operation.set_in(self.handle, slot.handle)
        except InvalidValueError as error:
            raise mismatch("CUDA does not allow this change", slot) from error

    def _check_bound(self, native: GraphBound, slot: Slot, old: Operation | None) -> None:
        if old and id(native) in map(id, old.natives):
            return
        if native.tree_key is not self.tree.key:
            native.refuse()
        if isinstance(native, GraphBlock) and not self._orders(native, slot.top or slot):
            raise mismatch("the node is not ordered within the life of that allocation", slot)

    def _orders(self, block: GraphBlock, slot: Slot) -> bool:
        """Whether a node was a user of `block` at instantiation, and so is ordered around it."""
        before = self.outline.dependencies.get(slot, ())
        return slot in block.users and any(source is block.slot for source, _ in before)

    def set_enabled(self, slot: Slot, enabled: bool) -> None:
        """The caller holds `tree.lock`, and has called `check_addressable`."""
        if slot.form == "kernel":
            with self._lock:
                call("switch", slot, rt.cudaGraphNodeSetEnabled, self.handle, slot.handle, enabled)
        elif enabled and slot in self.disabled_transfers:
            with self._lock, OnDevice(self.device):
                self._set_params(slot, self._get_transfer(slot))
                self.disabled_transfers.remove(slot)
        elif not enabled and slot not in self.disabled_transfers:
            if slot.form != "empty":
                self._placeholders.reserve_scratch(self, self._get_transfer(slot))
            with self._lock, OnDevice(self.device):
                self._disable_transfers([slot])

    def _get_transfer(self, slot: Slot) -> Transfer:
        if (transfer := self.operations.get(slot) or self._native_transfers.get(slot)) is None:
            raise NotSupportedError(f"Cannot disable {slot}: {_NOT_LINEAR}.")
        return cast(Transfer, transfer)

    def _disable_transfers(self, slots: Collection[Slot]) -> None:
        """Replace the nodes' operations by placeholders. After an error, the rest are enabled."""
        self.disabled_transfers.difference_update(slots)
        for slot in slots:
            if slot.form != "empty":
                self._placeholders.set_placeholder(self, slot, self._get_transfer(slot))
            self.disabled_transfers.add(slot)

    def update(self, source: GraphState, child: Slot | None = None) -> None:
        """Take the parameters of `source`, for the whole or for one child. Hold both locks."""
        source.tree.check_settled("update from")
        source.check_runnable()
        if source.tree.device != self.device:
            raise mismatch(f"the graph is on device {source.tree.device}, not {self.device}", None)
        twins = pair(scope := self._outline_of(child), outline(source))
        for state in source.walk():
            for slot, operation in state.operations.items():
                old = self.operations.get(twins[slot])
                if reason := old and operation.obstacle(old):
                    raise mismatch(reason, slot)
            if state.has_memory_nodes and source.tree is not self.tree:
                slot = next(s for s in state.slots.values() if s.kind in ("alloc", "free"))
                raise mismatch("an allocation belongs to the graph that made it", slot)
        if self._is_parallelized:
            self._check_source_races(source, twins, scope)
        disabled = self._prepare_disabled_transfers(twins)
        with self._lock, Harmless(self.device):
            function = rt.cudaGraphExecChildGraphNodeSetParams if child else rt.cudaGraphExecUpdate
            args = [child.handle, source.handle] if child else [source.handle]
            try:
                call("update", "an executable", function, self.handle, *args)
                self._take(source, twins, child)
            except GraphUpdateError as error:
                error.reason = "a node's parameters changed in a way that CUDA cannot apply"
                raise
            finally:
                self._disable_transfers(disabled)  # CUDA has overwritten their placeholders.

    def _check_source_races(
        self, source: GraphState, node_map: dict[Slot, Slot], scope: Outline
    ) -> None:
        changes = {
            node_map[slot]: get_node_footprint(state, slot)
            for state in source.walk()
            for slot in state.slots.values()
        }
        try:
            self._check_races(changes, scope)
        except GraphUpdateError as error:
            slot = next(slot for slot, target in node_map.items() if target is error.node)
            raise mismatch(error.reason, slot) from None

    def _prepare_disabled_transfers(self, node_map: dict[Slot, Slot]) -> list[Slot]:
        """Return the disabled nodes that an update reaches. Raise unless all can stay disabled."""
        targets = []
        for slot, target in node_map.items() if self.disabled_transfers else ():
            if target not in self.disabled_transfers or target.form == "empty":
                continue
            if target.removed:
                reason = "a disabled copy or fill node must still be in the instantiated graph"
                raise mismatch(reason, slot)
            self.check_addressable(target)
            operation = cast(GraphState, slot.state()).operations.get(slot)
            if (transfer := operation or read_transfer(slot)) is None:
                raise mismatch(f"the node is disabled, and for that {_NOT_LINEAR}", slot)
            self._placeholders.reserve_scratch(self, cast(Transfer, transfer))
            targets.append(target)
        return targets

    def _outline_of(self, child: Slot | None) -> Outline:
        if child is None:
            return self.outline
        pending = [self.outline]
        while child not in pending[-1].inner:
            inner = pending.pop().inner
            pending += inner.get(child.top or child) or [n for each in inner.values() for n in each]
        return pending[-1].inner[child][0]

    def _take(self, source: GraphState, twins: dict[Slot, Slot], child: Slot | None) -> None:
        """Hold what `source` uses, in the place of what the same nodes used before."""
        self._is_parallelized |= source.tree.is_parallelized
        kept: list[Native] = []
        for state in source.walk():
            kept += state.kept
            for slot in state.slots.values():
                if (operation := state.operations.get(slot)) is None:
                    self._copy_native_params(state, slot, twins[slot])
                elif isinstance(operation, Call):
                    operation = self._copy_call(twins[slot], operation)
                self._exchange(twins[slot], operation)
                self.labels[twins[slot]] = slot.label
        if any(found.reach == "any" for found in self._native_footprints.values()):
            kept.append(get_foreign_work())
        self.hold(_holdable(kept))
        for key in list(self._kept) if child is None else [child]:
            self.drop(_holdable(self._kept.pop(key, [])))
        self._kept[child] = kept
        for target in twins.values() if self._sources else ():
            if self._targets.get(earlier := self._sources.pop(target, target)) is target:
                del self._targets[earlier]
        for slot, target in twins.items():
            # A child that was copied from its sibling must not take the sibling's nodes.
            if slot is not target and (source.role == "root" or self.target(slot) is None):
                self._targets[slot], self._sources[target] = target, slot

    def _copy_call(self, slot: Slot, operation: Call) -> Call:
        """Give the node a callback of its own, whose calls are then in the order of the launches.

        That order tells which launch an exception belongs to.
        """
        if slot.removed or self.tree.damage is not None:
            return operation  # CUDA can no longer address the node.
        copy = Call.create(self.device, operation.callback.handle)
        with OnDevice(self.device):
            copy.set_in(self.handle, slot.handle)
        return copy

    def _copy_native_params(self, state: GraphState, slot: Slot, target: Slot) -> None:
        if (transfer := read_transfer(slot)) is None:
            self._native_transfers.pop(target, None)
            self._native_footprints[target] = get_node_footprint(state, slot)
        else:
            self._native_transfers[target] = transfer
            self._native_footprints[target] = Footprint(transfer.spans)

    def target(self, slot: Slot) -> Slot | None:
        """Its own slot for one of any graph that it has its parameters from."""
        return self._targets.get(slot, slot if slot in self.labels else None)

    def _exchange(self, slot: Slot, operation: Operation | None) -> None:
        if operation is not None:
            self.hold(_holdable(operation.held))
        if (old := self.operations.pop(slot, None)) is not None:
            self.drop(_holdable(old.held))
        if operation is not None:
            self.operations[slot] = operation
        if isinstance(operation, Call):
            self._call_requests[slot] = operation.callback.request
        elif operation is None:
            self._call_requests.pop(slot, None)
        if self._uses is not None and (operation is None or operation is not old):
            self._uses.note(slot, self._get_footprint(slot))

    def destroy(self) -> None:
        try:
            call("destroy", "an executable", rt.cudaGraphExecDestroy, self.handle)
            if self._launched and any(slot.kind == "alloc" for slot in self.outline.dependencies):
                for address in self._unfreed:
                    call("free", "a graph's allocation", rt.cudaFree, address)
                call("release", "graph memory", rt.cudaDeviceGraphMemTrim, self.device)
        finally:
            self.tree.executables.discard(id(self))
            self.shed()

    def shed(self) -> None:
        super().shed()
        self.operations.clear()
        self._kept.clear()
        self._placeholders.clear()
        self._call_requests.clear()
        self._uses = None

    @property
    def stalling_bytes(self) -> int:
        return 1 << 20 if self._stalls else 0


def _unfreed(state: GraphState) -> list[int]:
    """The allocations that outlive a launch. CUDA may give a freed one's address to the next."""
    if not state.has_memory_nodes:
        return []
    slots = state.extras if state.has_framework_allocations else state.slots.values()
    allocated, freed = (
        collections.Counter(allocated_address(s) for s in slots if s.kind == kind)
        for kind in ("alloc", "free")
    )
    return list(allocated - freed)
