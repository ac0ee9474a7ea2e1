"""PyTorch's and CuPy's part in a capture, and what the graph retains for them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from ..errors import CaptureError
from ..graph.state import GraphState
from ..graph.tree import Slot
from ..interop.framework import CaptureParticipant, Framework
from ..ownership import CaptureScope, Lane, Peers, get_capture_scopes, make_default_stream_error
from ..resources import lanes
from ..resources.blocks import DeviceBlock
from ..resources.exports import Export
from ..resources.foreign import ForeignBlock, Unseen
from ..runtime import OnDevice, call, rt
from .recording import ACTIVE, Recording, recording_of

# The handles of our streams on which a framework has worked. Those are never destroyed.
used_streams: set[int] = set()


class FrameworkResources(Unseen):
    """The pools, operands and library state that the frameworks' nodes use."""

    __slots__ = ("launch_checks",)
    handle: contextlib.ExitStack

    def __init__(self, device: int) -> None:
        super().__init__(contextlib.ExitStack(), device)
        self.launch_checks: list[Callable[[], object]] = []

    def before_use(self, lane: Lane, peers: Peers) -> None:
        super().before_use(lane, peers)
        for check in self.launch_checks:
            check()

    def destroy(self) -> None:
        self.launch_checks.clear()  # The operands first, while their streams are still private.
        self.handle.close()


class Libraries:
    """The `CaptureContext` of one capture and its bodies. Frameworks join it when first needed."""

    def __init__(
        self, state: GraphState, scope: CaptureScope, until_end: contextlib.ExitStack
    ) -> None:
        self.device, self._tree_key, self._scope = state.tree.device, state.tree.key, scope
        self.until_end = until_end.enter_context(contextlib.ExitStack())
        self.failure_reason: str | None = None
        self._resources: FrameworkResources | None = None
        self._participants: dict[Framework, CaptureParticipant] = {}
        self._tracked_threads: set[tuple[Framework, int]] = set()
        self._private_lanes: dict[int, Lane] = {}
        until_end.callback(self._private_lanes.clear)
        until_end.callback(self._participants.clear)  # They refer back to this object.

    def get_tracked_frameworks(self) -> list[Framework]:
        """Return the frameworks whose work on this thread goes into the capture."""
        thread = threading.get_ident()
        return [each for each in self._participants if (each, thread) in self._tracked_threads]

    def enter_stream(
        self, lane: Lane, frameworks: Sequence[Framework], block: contextlib.ExitStack
    ) -> None:
        """Track the work of `frameworks` on this thread, with `lane` current, within `block`."""
        is_used = bool(lane.shared) or lane.place[0] in used_streams
        for framework in frameworks:
            participant = self._participants.get(framework) or self._join(framework)
            block.enter_context(participant.enter_stream(is_used))
            if (key := (framework, threading.get_ident())) not in self._tracked_threads:
                block.enter_context(participant.track_thread())
                self._tracked_threads.add(key)
                block.callback(self._tracked_threads.remove, key)

    def _join(self, framework: Framework) -> CaptureParticipant:
        if self._resources is None:
            self._resources = resources = FrameworkResources(self.device)
            self.until_destroyed, self.launch_checks = resources.handle, resources.launch_checks
        return self._participants.setdefault(framework, framework.join_capture(self))

    def hand_to(self, state: GraphState, added: list[Slot]) -> None:
        """Have the graph hold the resources. One of cudaflow's work alone replays unordered."""
        if self._resources is None:
            return
        participants = self._participants.values()
        if any(each.has_operands for each in participants) or _has_foreign_work(state, added):
            state.keep([self._resources])
            state.has_framework_allocations |= any(
                slot.kind == "alloc" and slot not in state.extras for slot in added
            )
        else:
            for participant in participants:
                participant.discard()

    # As a `CaptureContext`

    def allocate(self, nbytes: int) -> tuple[int, object]:
        block = DeviceBlock.allocate(nbytes, self.device, None)
        return block.handle, Export(block)

    def has_stream(self, stream: int, device: int) -> bool:
        if stream == rt.cudaStreamLegacy or device != self.device:
            return False
        with OnDevice(device):
            _, status, capture_id, *_ = rt.cudaStreamGetCaptureInfo(stream)
        recording = Recording.running.get(capture_id) if status == ACTIVE else None
        if recording is None or recording.tree.key is not self._tree_key:
            return False
        used_streams.add(stream)
        return True

    def check_work(self, stream: int, device: int, work: object) -> None:
        is_other_task = (
            self._scope.thread == threading.get_ident() and self._scope not in get_capture_scopes()
        )
        if self.has_stream(stream, device):
            if is_other_task:
                raise CaptureError(
                    f"Cannot run {work}: the thread's current stream is in another task's capture. "
                    "Do not await inside a capture while other tasks use PyTorch or CuPy."
                )
        elif (lane := lanes.known(stream)) and isinstance(lane.recorder, Recording):
            lane.recorder.dependencies(lane)  # It raises while a conditional's body is open.
        elif stream in (rt.cudaStreamLegacy, rt.cudaStreamPerThread) and not is_other_task:
            raise make_default_stream_error(work)

    def fail(self, reason: str) -> None:
        self.failure_reason = self.failure_reason or reason

    def create_private_stream(self, stream: int, purpose: str) -> int:
        with OnDevice(self.device):
            priority = call("describe", "a stream", rt.cudaStreamGetPriority, stream)
        lane = lanes.create(self.device, False, priority, purpose)
        lanes.lend(lane)
        handle = lanes.publish(lane)
        self._private_lanes[handle] = lane
        self.until_destroyed.callback(lambda: lane)  # It only keeps the reference.
        return handle

    def get_stream_owner(self, private_stream: int) -> object:
        return self._private_lanes[private_stream]

    @contextlib.contextmanager
    def redirect(self, stream: int, private_stream: int) -> Iterator[None]:
        lane = lanes.borrow(stream, None, self.device)
        recording: Recording = recording_of(lane, "A framework's operator")
        with recording.redirect(lane, self._private_lanes[private_stream]):
            yield


def _has_foreign_work(state: GraphState, added: list[Slot]) -> bool:
    pending = [(state, added)]
    for nested, slots in pending:
        for slot in slots:
            pending += [(inner, inner.refresh()) for inner in nested.inner.get(slot, ())]
            if slot in nested.operations:
                if any(isinstance(n, ForeignBlock) for n in nested.operations[slot].natives):
                    return True
            elif slot.kind not in ("empty", "child", "conditional"):
                return True
    return False
