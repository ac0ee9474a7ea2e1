"""A native stream, and the one path by which work gets onto it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, Protocol

from ..errors import CaptureError, CudaError, OwnershipError
from ..runtime import Harmless, OnDevice, barred, call, check_allowed, device_count, is_current, rt
from .capture_scope import get_capture_scopes, make_default_stream_error
from .native import Native
from .ordering import UNKNOWN_PEER, Peers, Place, is_capturing, order, places
from .release import linger
from .timeline import Timeline, is_complete
from .waiting import wait_until


class Work(Protocol):
    """Something that can be queued on a lane."""

    @property
    def natives(self) -> Sequence[Native]:
        """What must outlive it."""

    def enqueue(self, lane: Lane) -> None:
        """Make the native call. The lane is locked, and its device is current."""


class Recorder(Protocol):
    """The capture that a lane is part of."""

    def take(self, lane: Lane, work: Any, label: str | None) -> None:
        """Add `work` to the graph, after the lane's earlier work."""

    def keep(self, natives: Sequence[Native]) -> None:
        """Have the graph hold what its work uses unseen."""

    def reveal(self, lane: Lane) -> None:
        """Tell CUDA how far the lane has got, since other code may now add to it."""


class Lane(Native):
    """A native stream. Several `Stream` objects may share one.

    A lane is private until its handle is handed out. While it is `shared`, other code may begin a
    capture on it at any time, so each operation first asks CUDA, and is then fenced.
    """

    __slots__ = (
        *("_among_several", "branches", "facts", "launchers", "link", "owners", "place"),
        *(
            "key",
            "root_timeline",
            "published",
            "recorder",
            "recycle",
            "released",
            "shared",
            "thread",
            "timeline",
        ),
    )

    # Set by the stream layer: the recorder for a capture that a shared lane turns out to be in.
    find_recorder: ClassVar[Callable[[Lane], Recorder]]

    def __init__(self, handle: Any, device: int, *, borrowed: bool = False) -> None:
        super().__init__(handle, device)
        # For a borrowed stream, the objects that it was wrapped from: one of them may own it.
        self.owners: dict[type, object] | None = {} if borrowed else None
        self.place: Place = int(handle), device
        # How many have its handle, and whether one of them has it for good.
        self.shared = int(borrowed)
        self.published = borrowed
        # What takes the stream in the end, if a library may use it even after that.
        self.recycle: Callable[[Any], None] | None = None
        self.released = False
        # Identifies it without keeping it alive.
        self.key = object()
        self.facts: dict[str, Any] = {}
        self.thread: threading.Thread | None = None
        self.recorder: Recorder | None = None
        self.timeline = Timeline.acquire(device)
        self.timeline.stream = None if self.shared else handle
        # For a fork's branch, that of the stream that was forked, which gets its callbacks' errors.
        self.root_timeline = self.timeline
        # The one-node executables that launch its kernels, and the lanes of its past forks.
        self.launchers: dict[object, Any] = {}
        self.branches: list[Lane] = []
        # The record of the event by which other streams wait for this one.
        self.link: Any = None
        self._among_several = device_count() > 1

    def __str__(self) -> str:
        return f"stream {int(self.handle):#x}"

    @property
    def is_default(self) -> bool:
        """Whether it is the legacy stream, or a thread's default stream."""
        return self.place[0] in (rt.cudaStreamLegacy, rt.cudaStreamPerThread)

    def submit(self, work: Work, label: str | None = None) -> None:
        """Queue `work`, or add it to the capture that this lane is in."""
        if barred:
            check_allowed()
        if not self.shared and (not self._among_several or is_current(self.device)):
            timeline = self.timeline
            with timeline.lock:
                # The common case, in which there is nothing to ask, prepare or order.
                if (recorder := self.recorder) is None and not self.shared:
                    for native in work.natives:
                        if native.guarded:
                            break
                        native.uses[timeline] = timeline.clock
                    else:
                        return work.enqueue(self)
            if recorder is not None:
                return recorder.take(self, work, label)
        with OnDevice(self.device):
            return self._submit(work, label)

    def _submit(self, work: Work, label: str | None) -> None:
        recorder = self.capture() if self.shared else self.recorder
        if recorder is None:
            if self.is_default and work.natives and get_capture_scopes():
                raise make_default_stream_error(
                    "an executable" if isinstance(work, Native) else repr(work)
                )
            peers: Peers = set()
            for native in work.natives:
                if native.guarded:
                    native.before_use(self, peers)
            others = self.streams_of(peers) if peers else ()
            with self.timeline.lock:
                if (recorder := self.recorder) is None:
                    tick = self._enqueue_ordered(work, others)
        if recorder is not None:
            recorder.take(self, work, label)
        elif UNKNOWN_PEER in peers:
            wait_until(lambda: self.timeline.has_reached(tick), None, self)

    def _enqueue_ordered(self, work: Work, others: Collection[Place]) -> int:
        """Enqueue `work` between two waits with `others`, and return its tick. Hold the lock."""
        natives, timeline = work.natives, self.timeline
        tick = timeline.clock
        for native in natives:
            native.uses[timeline] = tick
        try:
            for other in others:
                order(other, self.place)
            work.enqueue(self)
            for other in others:
                order(self.place, other)
        finally:
            if self.shared:
                self._fence_work()
            for native in natives:
                if native.holds_python:
                    linger(native, native)
        return tick

    def _fence_work(self) -> None:
        try:
            self.timeline.fence(self.handle)
        except CudaError:
            # With no fence, the work's operands would look unused.
            with Harmless():
                rt.cudaStreamSynchronize(self.handle)
            raise

    def streams_of(self, peers: Peers) -> set[Place]:
        """The other streams that work here must be ordered with, outside a capture."""
        others = places(peers, self.place)
        if any(map(is_capturing, others)):
            raise CaptureError(
                f"This work on {self} must be ordered with another library's current stream, which "
                "is capturing. Queue it on that stream; Stream.wrap() takes the library's object."
            )
        return others

    def capture(self) -> Recorder | None:
        """The capture that this lane is in now."""
        if self.recorder is not None or not self.shared:
            return self.recorder
        if self.thread is not None and self.thread is not threading.current_thread():
            raise OwnershipError(
                f"This per-thread stream belongs to thread {self.thread.name!r}; "
                "call Stream.per_thread() in the thread that uses it."
            )
        with OnDevice(self.device):
            capturing = call("use", self, rt.cudaStreamIsCapturing, self.handle)
        return Lane.find_recorder(self) if capturing else None

    def check_not_capturing(self, action: str) -> None:
        if self.capture() is not None:
            raise CaptureError(f"Cannot {action} {self} while it is capturing.")

    def set_recorder(self, recorder: Recorder | None) -> None:
        """Enter or leave a capture. Between the two, CUDA must not be asked about the stream."""
        with self.timeline.lock:
            if recorder is not None and self.recorder is not None:
                raise CaptureError(f"Cannot capture on {self}: it is already capturing.")
            self._go_private(recorder is None and not self.shared)
            self.recorder = recorder

    def hand_over(self, recorder: Recorder | None) -> None:
        """Go straight from one capture to another, or to none."""
        if recorder is None:
            self.set_recorder(None)
        else:
            self.recorder = recorder

    def share(self, users: int = 1) -> None:
        """Prepare for other code to use the handle, or with -1 to stop using it."""
        with self.timeline.lock:
            self._go_private(self.recorder is None and not self.shared + users)
            self.shared += users

    def publish(self) -> None:
        """Share it for good."""
        with self.timeline.lock:
            if not self.published:
                self._go_private(False)
                self.shared, self.published = self.shared + 1, True

    def _go_private(self, private: bool) -> None:
        if not private and self.timeline.stream is not None:
            self.timeline.fence(self.handle)
        self.timeline.stream = self.handle if private else None

    def mark(self, action: str) -> int:
        """A tick that covers all work queued so far, by other libraries too."""
        while True:
            if self.shared or self.recorder is not None:
                self.check_not_capturing(action)
            with self.timeline.lock:
                if not self.shared:
                    return self.timeline.clock
                if self.recorder is None:  # Or another thread has just begun a capture.
                    with OnDevice(self.device):
                        return self.timeline.fence(self.handle)

    def try_mark(self) -> int | None:
        """The same for a finalizer, which must not block. None if it is not possible now."""

        def mark() -> int | None:
            if self.recorder is not None:
                return None
            if not self.shared:
                return self.timeline.clock
            with OnDevice(self.device):
                return None if is_capturing(self.place) else self.timeline.fence(self.handle)

        return self.timeline.unless_locked(mark)

    def is_done(self) -> bool:
        """Whether all queued work has finished."""
        self.check_not_capturing("query")
        with Harmless(self.device), self.timeline.lock:
            if self.recorder is not None:
                return False  # Another thread has just begun a capture.
            done = is_complete(rt.cudaStreamQuery, self.handle, self)
            if done:
                self._trim()
            return done

    def _trim(self) -> None:
        if self.timeline.owes_trim:
            self.timeline.owes_trim = False
            call("synchronize", self, rt.cudaStreamSynchronize, self.handle)

    def pending(self) -> dict[Timeline, int]:
        # Its timeline needs the stream until the last tick has been reached.
        tick = self.timeline.clock
        return {self.timeline: self.uses.setdefault(self.timeline, tick) if self.released else tick}

    def destroy(self) -> None:
        self.timeline.retire()
        self.launchers.clear()
        self.branches.clear()
        self.link = None
        if self.owners is None:
            try:
                self._trim()
            finally:
                if self.recycle:
                    self.recycle(self.handle)
                else:
                    call("destroy", self, rt.cudaStreamDestroy, self.handle)
        self.owners = None

    def __del__(self, release: Any = Native.__del__) -> None:
        self.released = True
        release(self)
