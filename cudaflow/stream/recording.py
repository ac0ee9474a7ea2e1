"""One native capture into one graph, and the streams that take part in it.

cudaflow's own work is not captured by CUDA. It is added to the graph as nodes, after the stream's
capture dependencies, which gives each node a handle and an operation. The native capture is there
for other libraries' work, so it hears of a node, or of a stream that joins, only once others have
the stream's handle.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import CaptureError, CudaError
from ..graph import edges
from ..graph.edges import PLAIN
from ..graph.graph import Graph
from ..graph.state import Dependencies, GraphState
from ..graph.tree import Slot, refuse_invalidated
from ..operations.operation import Operation
from ..operations.signals import Record, Wait
from ..ownership import Lane, Native, Peers, Place, is_capturing, places
from ..resources import lanes
from ..resources.event import Marker
from ..runtime import OnDevice, call, failure, rt

if TYPE_CHECKING:
    from .framework_capture import Libraries

ACTIVE = rt.cudaStreamCaptureStatus.cudaStreamCaptureStatusActive
_INVALIDATED = rt.cudaStreamCaptureStatus.cudaStreamCaptureStatusInvalidated
_REPLACE = 1  # cudaStreamSetCaptureDependencies


def _without_implied(after: Dependencies) -> Dependencies:
    """Without where a fork began, say, if a branch has gone on from there."""
    links = (link for slot in after for link in edges.incoming(slot.handle).items())
    implied = {source for source, data in links if data == PLAIN}
    return {slot: data for slot, data in after.items() if int(slot.handle) not in implied}


class Recording:
    """Every method but `begin` and `end` may be called from any thread."""

    # By capture id, for the streams that other code joins to one.
    running: ClassVar[dict[int, Recording]] = {}

    def __init__(self, graph: Graph, origin: Lane, mode: Any) -> None:
        self.graph, self.origin, self.mode = graph, origin, mode
        self.state: GraphState = graph._open()
        self.tree = self.state.tree
        self.thread = threading.current_thread()
        # Each stream, and whether it has added work that the origin must wait for.
        self.lanes: dict[Lane, bool] = {}
        # What each event recorded here comes after.
        self.marks: dict[Marker, Dependencies] = {}
        # While a body is open: what each stream comes after.
        self.suspended: dict[Lane, Dependencies] | None = None
        # Why the graph is unfit for use, although the capture is valid.
        self.flaw: str | None = None
        # The if nodes that can still get an else block.
        self.open_ifs: set[Slot] = set()
        # The frameworks' part in it, unless another library began it.
        self.libraries: Libraries | None = None
        # The nodes that a stream comes after only in case a framework's next work there needs it.
        self._lent: set[Slot] = set()
        # Whether a stream may have been taken off the path that it was on.
        self.is_hand_wired = False
        # What each private stream comes after, where CUDA has not been told of it.
        self._untold: dict[Lane, Dependencies] = {}
        # The streams besides the origin that are in the native capture, and those that are not.
        self._joined: dict[Lane, None] = {}
        self._apart: set[Lane] = set()
        self._id: int | None = None
        self._link: Marker | None = None

    @property
    def is_open(self) -> bool:
        return self._id is not None or self.suspended is not None

    # Beginning and ending

    def begin(self, after: Dependencies) -> None:
        """Start the native capture. The origin's recorder is already this."""
        with self.tree.lock, OnDevice(self.origin.device):
            self.lanes.setdefault(self.origin, False)
            stream = self.origin.handle
            begin = rt.cudaStreamBeginCaptureToGraph
            call(
                "capture on", self.origin, begin, stream, self.state.handle, [], None, 0, self.mode
            )
            self.tree.capturing, self._id = self.origin, -1
            self._id = call("capture on", self.origin, rt.cudaStreamGetCaptureInfo, stream)[1]
            self.running[self._id] = self
            if after:
                self.set_dependencies(self.origin, after)

    def _stop(self) -> None:
        """End the native capture, with every stream joined: CUDA destroys the graph otherwise."""
        if self._id is None:
            return
        self.running.pop(self._id, None)
        self._id, joined, self._joined = None, self._joined, {}
        for lane in self.origin, *joined:
            self._untold.pop(lane, None)
        with OnDevice(self.origin.device):
            try:
                for lane in joined:
                    self._connect(lane, self.origin)
            except CudaError:
                pass  # cudaStreamEndCapture has the last word.
            finally:
                error, _ = rt.cudaStreamEndCapture(self.origin.handle)
        if error:
            # CUDA has destroyed the graph. If that was a body, destroying its parent would crash.
            self.tree.abandoned = True
            self.tree.damage = f"a capture into it failed with {error.name}"
            raise failure(error, rt.cudaStreamEndCapture, "end the capture on", self.origin)

    def end(self, successor: Recording | None) -> None:
        """End the capture, whatever has happened, and hand the origin to `successor`."""
        with self.tree.lock:
            try:
                try:
                    self.flaw = self.flaw or self._unjoined()
                finally:
                    self._stop()
            finally:
                self.tree.capturing = successor.origin if successor else None
                self._forget_marks()
                for lane in self.lanes:
                    if lane is not self.origin:
                        lane.set_recorder(None)
                self.origin.hand_over(successor)
                self.lanes, self._untold, self._apart, self._link = {}, {}, set(), None

    def _forget_marks(self) -> None:
        for marker in self.marks:
            if marker.recorder is self:
                marker.recorder = None
        self.marks = {}

    def _unjoined(self) -> str | None:
        working = [lane for lane, busy in self.lanes.items() if busy and lane is not self.origin]
        if not working or self._id is None or self.tree.closed:
            return None
        try:
            joined = self.dependencies(self.origin)
        except CaptureError:
            return None
        for lane in working:
            if any(s not in joined and edges.is_leaf(s.handle) for s in self.dependencies(lane)):
                return (
                    f"{lane} joined it and was never waited for. Have the capturing stream wait "
                    "for it, or use fork(), which does"
                )
        return None

    def check_suspendable(self, lane: Lane) -> None:
        self.dependencies(lane)
        if self.thread is not threading.current_thread():
            raise CaptureError("A conditional block must be in the thread that began the capture.")

    def suspend(self, body: Lane) -> None:
        """End the native capture until `resume`, so that one on `body` can be the only one.

        If a body's capture and its parent's were both invalidated, ending them would crash.
        """
        involved = self.origin, body, *self._joined
        self.suspended = {lane: self.dependencies(lane) for lane in involved}
        self._stop()

    def resume(self) -> None:
        with self.tree.lock:
            assert self.suspended is not None
            positions, self.suspended = self.suspended, None
            if self.tree.damage is None and not self.tree.closed:
                self.begin(positions.pop(self.origin))
                for lane, after in positions.items():
                    self._start(lane, after)

    # The streams

    def _connect(self, source: Lane, target: Lane) -> None:
        # Not a shared event: CUDA ties this one to the capture until that ends.
        self._link = link = self._link or Marker(self.origin.device, timing=False)
        call("join", target, rt.cudaEventRecord, link.handle, source.handle)
        call("join", target, rt.cudaStreamWaitEvent, target.handle, link.handle, 0)

    def join(self, lane: Lane, after: Dependencies) -> None:
        """Bring another stream into the capture."""
        with self.tree.lock:
            self._check_running()
            if lane.place[0] == rt.cudaStreamLegacy:
                raise CaptureError("CUDA cannot bring the legacy stream into a capture.")
            if lane.device != self.origin.device:
                raise ValueError(f"{lane} is not on the capture's device, {self.origin.device}")
            if lane in self.lanes:
                self.set_dependencies(lane, after)
            else:
                self.adopt(lane)
                self._start(lane, after)

    def adopt(self, lane: Lane) -> None:
        with self.tree.lock:
            lane.set_recorder(self)
            self.lanes[lane] = False
            self._joined[lane] = None

    def _start(self, lane: Lane, after: Dependencies) -> None:
        """Start a stream that is not in the native capture, which it joins only if it must.

        Every conditional block has to reconnect all that have.
        """
        # Another thread could not reach a per-thread origin later.
        if lane.shared or lane.recycle or self.origin.thread:
            with OnDevice(lane.device):
                self._connect(self.origin, lane)
            self._apart.discard(lane)
            self._joined[lane] = None
        else:
            self._apart.add(lane)
            self._joined.pop(lane, None)
        self.set_dependencies(lane, after)

    def proxy(self, lane: Lane) -> Lane:
        """The stream to ask CUDA about the capture that `lane` is in."""
        return self.origin if lane in self._apart and self._id is not None else lane

    def gather(self, lane: Lane, branches: list[Lane], start: Dependencies) -> None:
        """Make `lane` wait for a fork's streams, which began after `start`."""
        with self.tree.lock:
            after, has_moved = self.dependencies(lane), False
            for branch in branches:
                if branch not in self.lanes:
                    raise CaptureError("A fork that began outside a capture must end outside it.")
                after |= (end := self.dependencies(branch))
                has_moved |= bool(end) and end.keys().isdisjoint(start)
                self.lanes[lane] |= self.lanes[branch]
                self.lanes[branch] = False
            self._lent.difference_update(after)
            if has_moved and not self.is_hand_wired:
                after = {slot: data for slot, data in after.items() if start.get(slot) != PLAIN}
            self.set_dependencies(lane, _without_implied(after))

    def _check_running(self) -> None:
        if self.suspended is not None:
            raise CaptureError(
                "While the body of a conditional is open, the outer capture's streams cannot be "
                "used. Send the work to the body, or to a fork() of it."
            )
        if self._id is None or self.tree.closed:
            self.tree.check()
            raise CaptureError("The capture has ended.")

    def dependencies(self, lane: Lane) -> Dependencies:
        """What the next work on `lane` comes after."""
        with self.tree.lock:
            if self._id is None or self.tree.closed:
                self._check_running()
            untold = self._untold.get(lane)
            ask = rt.cudaStreamGetCaptureInfo if untold is None else rt.cudaStreamIsCapturing
            answer = ask((self.proxy(lane) if self._apart else lane).handle)
            if answer[0]:
                raise failure(answer[0], ask, "inspect the capture on", lane)
            if answer[1] != ACTIVE:
                refuse_invalidated()
            if untold is not None:
                return untold.copy()
            found, (nodes, data) = {}, answer[4:6]
            for i, node in enumerate(nodes):
                found[self.state.slot_of(int(node))] = edges.from_native(data[i]) if data else PLAIN
            return found

    def set_dependencies(self, lane: Lane, after: Dependencies) -> None:
        if lane in self._apart:
            self._untold[lane] = after.copy()
            return
        nodes, data = [slot.handle for slot in after], edges.to_native(list(after.values()))
        update = rt.cudaStreamUpdateCaptureDependencies
        call("capture on", lane, update, lane.handle, nodes, data, len(nodes), _REPLACE)
        self._untold.pop(lane, None)

    def reveal(self, lane: Lane) -> None:
        with self.tree.lock:
            if (untold := self._untold.get(lane)) is None:
                return
            if self.suspended is not None:
                self.suspended[lane] = untold
            elif lane in self._apart:
                # It raises if the capture is invalid, or else others' work here would simply run.
                self._start(lane, self.dependencies(lane))
            elif rt.cudaStreamIsCapturing(lane.handle)[1] != _INVALIDATED:
                self.set_dependencies(lane, untold)

    # Frameworks' streams. Work on two branches stays parallel, unless a framework's comes between.

    def among(self, others: Iterable[Place]) -> list[Lane]:
        """Those of other libraries' streams that are in this capture."""
        found = (
            lanes.borrow(handle, None, device)
            for handle, device in others
            if is_capturing((handle, device)) and handle != rt.cudaStreamLegacy
        )
        return [lane for lane in found if lane.capture() is self]

    def follow(self, lane: Lane, others: list[Lane]) -> None:
        """Order `lane` after the work so far on `others`."""
        with self.tree.lock:
            after = self.dependencies(lane)
            for other in others:
                found = self.dependencies(other).items()
                after |= {slot: data for slot, data in found if slot not in self._lent}
            self.set_dependencies(lane, _without_implied(after))

    def lead(self, lane: Lane, others: list[Lane]) -> None:
        """Order the later work on `others` after `lane`."""
        with self.tree.lock:
            own = self.dependencies(lane)
            covered = self._lent & {
                self.state.slot_of(h) for s in own for h in edges.incoming(s.handle)
            }
            for other in others:
                after = {
                    s: data for s, data in self.dependencies(other).items() if s not in covered
                }
                self._lent.update(own.keys() - after.keys())
                self.set_dependencies(other, own | after)

    @contextlib.contextmanager
    def redirect(self, lane: Lane, substitute: Lane) -> Iterator[None]:
        """Capture a block's native work on `substitute` as if it were on `lane`."""
        with self.tree.lock:
            start = self.dependencies(lane)
            self._connect(lane, substitute)
            self.set_dependencies(substitute, start)
        try:
            yield
            with self.tree.lock:
                own = self.dependencies(lane).items()
                added = {slot: data for slot, data in own if slot not in start}
                self.set_dependencies(lane, self.dependencies(substitute) | added)
        finally:
            # With no dependencies it needs no join. This fails if the capture is invalid.
            with contextlib.suppress(CudaError):
                self.set_dependencies(substitute, {})

    # The work

    def keep(self, natives: Sequence[Native]) -> None:
        with self.tree.lock:
            self.state.keep(natives)

    def insert(self, lane: Lane, add: Callable[[Dependencies], Slot]) -> Slot:
        """Continue `lane` with the node that `add(after)` makes."""
        with self.tree.lock:
            return self._continue(lane, add(self.dependencies(lane)))

    def _continue(self, lane: Lane, slot: Slot) -> Slot:
        if not (lane.shared or lane.recycle) or lane in self._untold:
            self._untold[lane] = {slot: PLAIN}
        else:
            update = rt.cudaStreamUpdateCaptureDependencies
            (error,) = update(lane.handle, [slot.handle], None, 1, _REPLACE)
            if error:
                raise failure(error, update, "capture on", lane)
        self.lanes[lane] = True
        return slot

    def take(self, lane: Lane, work: Any, label: str | None) -> None:
        if not isinstance(work, Operation):
            raise CaptureError(
                "An executable cannot go into a capture: add its graph with stream.add_child()."
            )
        with self.tree.lock:
            if isinstance(work, (Record, Wait)):
                self._signal(lane, work, label)
                return
            peers: Peers = set()
            for native in work.natives:
                if native.guarded:
                    native.add_peers(lane, peers)
            if others := peers and self.among(places(peers, lane.place)):
                self.follow(lane, others)
            self._continue(lane, self.state.add(work, self.dependencies(lane), label))
            if others:
                self.lead(lane, others)

    def _signal(self, lane: Lane, work: Record | Wait, label: str | None) -> None:
        marker = work.marker
        if isinstance(work, Wait):
            if marker.recorder is self:
                self.set_dependencies(lane, self.dependencies(lane) | self.marks[marker])
            elif marker.recorder is not None or marker.is_edge or not work.external:
                raise CaptureError(
                    f"A capture cannot wait for {marker}, which was not recorded in it (nor, in a "
                    "conditional's body, in that body). Wait before the block; or, for each replay "
                    "to wait, pass external=True."
                )
        if work.external:
            self.insert(lane, lambda after: self.state.add(work, after, label))
        if isinstance(work, Record):
            # No native record, which would spoil the event and not survive `suspend`.
            self.marks[marker] = self.dependencies(lane)
            marker.recorder, marker.is_edge, marker.position = self, not work.external, None


def recording_of(lane: Lane, needed_by: str | None = None) -> Any:
    """The lane's `Recording`. Without one it is None, or an error if it is `needed_by` a call."""
    recording = lane.capture()
    if recording is None and needed_by:
        raise CaptureError(f"{needed_by} works only inside stream.capture().")
    return recording
