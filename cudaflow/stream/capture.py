"""Captures, as users see them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Literal, Self

import attrs

from ..errors import CaptureError, CudaflowError, EmptyCaptureWarning, NotSupportedError
from ..graph.edges import EdgeData
from ..graph.foreign_operands import retain_foreign_operands
from ..graph.graph import Graph
from ..graph.nodes import After, Node
from ..graph.structure import state_of
from ..graph.tree import Slot
from ..interrupts import ProtectedBlock, protected_block
from ..ownership import CaptureScope, Kept, Lane, gc_pause
from ..resources.resource import Queue, Resource, lane_of
from ..runtime import call, device_count, rt
from ..values import choice
from .framework_capture import Libraries
from .libraries import enter_captured_stream, get_active_frameworks
from .recording import Recording, recording_of

type CaptureMode = Literal["global", "thread_local", "relaxed"]

# In the order of cudaStreamCaptureMode.
_MODES: tuple[CaptureMode, ...] = "global", "thread_local", "relaxed"

_NATIVE_MODES: dict[str, Any] = {m: rt.cudaStreamCaptureMode(i) for i, m in enumerate(_MODES)}


def _native_mode(mode: CaptureMode) -> Any:
    return choice(mode, "mode", _NATIVE_MODES)


@protected_block
def thread_capture_mode(mode: CaptureMode) -> Iterator[CaptureMode]:
    """Set for a block which captures restrict this thread's calls. It yields the previous mode."""
    native, exchange = _native_mode(mode), rt.cudaThreadExchangeStreamCaptureMode
    device_count()
    previous = call("set", "this thread's capture mode", exchange, native)
    try:
        yield _MODES[int(previous)]
    finally:
        call("restore", "this thread's capture mode", exchange, previous)


@attrs.frozen
class CaptureInfo:
    """A stream's part in a capture. `dependencies` are what its next work comes after."""

    status: Literal["none", "active", "invalidated"]
    id: int | None = None
    dependencies: tuple[tuple[Node, EdgeData], ...] = ()


def capture_info(lane: Lane) -> CaptureInfo:
    asked = lane.recorder.proxy(lane) if isinstance(lane.recorder, Recording) else lane
    status, capture_id, *_ = call("inspect", lane, rt.cudaStreamGetCaptureInfo, asked.handle)
    if int(status) != 1:
        return CaptureInfo("invalidated" if status else "none")
    recording: Recording = recording_of(lane)
    with recording.tree.lock:
        after = recording.dependencies(lane).items()
        return CaptureInfo(
            "active", capture_id, tuple((recording.graph._node(s), d) for s, d in after)
        )


def depend_on(lane: Lane, after: After, replace: bool) -> None:
    recording: Recording = recording_of(lane, "Changing a capture's dependencies")
    with recording.tree.lock:
        current, given = recording.dependencies(lane), recording.graph._dependencies(after)
        recording.is_hand_wired |= replace
        recording.set_dependencies(lane, given if replace else current | given)


class Capture(ProtectedBlock["Capture"]):
    """A block in which a stream's work is recorded as a graph, and not run.

    However the block ends, the capture does too. After an exception a new graph is closed, and an
    existing one is as it was.
    """

    def __init__(
        self, stream: Queue, mode: CaptureMode, into: Graph | None, after: After, frameworks: bool
    ) -> None:
        lane = lane_of(stream)
        self._stream, self._mode, self._strict = stream, _native_mode(mode), mode != "relaxed"
        if into is None and after is not None:
            raise ValueError("after= names nodes of an existing graph, so it needs into=")
        if into is not None and state_of(into).tree.device != lane.device:
            raise ValueError(f"Cannot capture into {into!r} with {stream!r}")
        self._graph, self._is_new, self._after = into, into is None, after
        self._recording: Recording | None = None
        self._used, self._frameworks = False, frameworks

    @property
    def graph(self) -> Graph:
        """The graph. It can be instantiated once the block has ended."""
        if self._graph is None:
            raise CaptureError("The capture has not begun: use `with stream.capture() as capture`.")
        return self._graph

    @property
    def active(self) -> bool:
        return self._recording is not None

    @property
    def dependencies(self) -> tuple[Node, ...]:
        """The nodes that the stream's next work comes after. Assign to replace them."""
        return tuple(node for node, _ in capture_info(self._origin()).dependencies)

    @dependencies.setter
    def dependencies(self, after: After) -> None:
        depend_on(self._origin(), after, replace=True)

    def _origin(self) -> Lane:
        if self._recording is None:
            raise CaptureError("Only an open capture has dependencies.")
        self._recording.dependencies(self._recording.origin)
        return self._recording.origin

    def keep(self, *objects: object) -> None:
        """Have the graph and its executables hold objects that its work uses unseen.

        Examples are memory behind an address that a kernel stores, and the tensors of a C++
        extension that bypasses PyTorch's dispatcher.
        """
        with self.graph._locked() as state:
            pending, seen = list(objects), set()
            while pending:
                if isinstance(item := pending.pop(), Resource):
                    state.keep(item._natives())
                elif id(item) not in seen:
                    seen.add(id(item))
                    state.keep([Kept(item, state.tree.device)])
                    # A list alone would not stop its resources from being closed, or taken out.
                    if isinstance(item, list | tuple | set | dict):
                        pending += item.values() if isinstance(item, dict) else item

    def _begin(self) -> Self:
        lane = lane_of(self._stream)
        if self._used:
            raise CaptureError("A capture can be entered once: call stream.capture() again.")
        if int(lane.handle) == rt.cudaStreamLegacy:
            raise CaptureError("CUDA cannot capture the legacy stream: use a cudaflow.Stream().")
        lane.check_not_capturing("begin a capture on")
        graph = Graph(device=lane.device) if self._graph is None else self._graph
        with contextlib.ExitStack() as block, graph._locked() as state:
            state.tree.check_settled("capture into")
            if state.tree.owner is not None:
                raise NotSupportedError(
                    "Cannot capture into a borrowed graph: if the capture failed, CUDA would "
                    "destroy the graph under its owner. Capture into a clone of it."
                )
            after = graph._dependencies(self._after)
            if not self._is_new:
                state.added_since(len(state.slots))
            self._marks = len(state.conditions), len(state.kept), len(state.slots)
            recording = Recording(graph, lane, self._mode)
            block.callback(gc_pause.release, self)
            gc_pause.acquire(self)
            scope = CaptureScope(self._strict, recording.keep)
            block.callback(scope.end)
            recording.libraries = Libraries(state, scope, block)
            if self._frameworks:
                enter_captured_stream(lane, recording, get_active_frameworks(), block)
            lane.set_recorder(recording)
            try:
                recording.begin(after)
            except BaseException:
                with contextlib.suppress(CudaflowError):
                    recording.end(None)
                raise
            self._block = block.pop_all()
        self._graph, self._recording, self._after, self._used = graph, recording, None, True
        return self

    def _end(self, error: BaseException | None) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        with self._block, recording.tree.lock:
            added: list[Slot] | None = None
            try:
                recording.end(None)
                added = None if error else self._finish(recording)
            except CudaflowError:
                if error is None:  # Otherwise the user's exception is the one to see.
                    raise
            finally:
                if added is None:
                    self._undo(recording)
        if not (error or added or recording.tree.closed):
            warnings.warn(
                "Nothing was captured. Did the work go to another stream?",
                EmptyCaptureWarning,
                stacklevel=3,
            )

    def _finish(self, recording: Recording) -> list[Slot]:
        if recording.tree.closed:
            return []
        libraries = recording.libraries
        assert libraries is not None
        if flaw := recording.tree.damage or recording.flaw or libraries.failure_reason:
            raise CaptureError(f"The capture failed: {flaw}.")
        added = recording.state.added_since(self._marks[2])
        recording.state.check_nodes(added)
        retain_foreign_operands(recording.state, added)
        libraries.hand_to(recording.state, added)
        return added

    def _undo(self, recording: Recording) -> None:
        state, tree = recording.state, recording.tree
        if tree.damage is None and not tree.closed:
            if self._is_new:
                self.graph.close()
                return
            try:
                if len(state.conditions) > self._marks[0]:
                    raise NotSupportedError("CUDA cannot remove a condition")
                for slot in reversed(state.added_since(self._marks[2])):
                    state.remove(slot)
                del state.kept[self._marks[1] :]
            except CudaflowError as error:
                tree.damage = f"a failed capture could not be undone: {error}".rstrip(".")
        if tree.damage is not None:
            root = self.graph._outer or self.graph
            for nested in list(root._state.walk()) if root._state else ():
                nested.release_operands()

    def __repr__(self) -> str:
        phase = "open" if self.active else "ended" if self._used else "not begun"
        return f"<Capture on {self._stream!r}, {phase}>"
