"""Events."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, Self

from ..errors import CaptureError, InvalidValueError
from ..ownership import (
    Native,
    Timeline,
    check_may_wait,
    is_complete,
    raise_failures,
    wait_for_async,
    wait_until,
)
from ..runtime import Harmless, OnDevice, call, rt
from ..values import instance
from .device import DeviceLike, device_index
from .resource import Queue, Resource, StreamLike, lane_of


class Marker(Native):
    """A native event, and what is known of its last record."""

    __slots__ = ("is_edge", "position", "recorded_elsewhere", "recorder", "timing")

    def __init__(self, device: int, timing: bool) -> None:
        flags = rt.cudaEventDefault if timing else rt.cudaEventDisableTiming
        with OnDevice(device):
            super().__init__(call("create", "an event", rt.cudaEventCreateWithFlags, flags), device)
        self.timing = timing
        # Where it was recorded. Seeing it complete then spares other waits the later work there.
        self.position: tuple[Timeline, int] | None = None
        # A graph or another library may record it unseen, so that `position` proves nothing.
        self.recorded_elsewhere = False
        # The open capture that recorded it, and whether it left no node there.
        self.recorder: Any = None
        self.is_edge = False

    def __str__(self) -> str:
        return f"event {int(self.handle):#x}"

    def open_capture(self) -> Any:
        """The capture that recorded it, if that is still open."""
        if self.recorder is not None and not self.recorder.is_open:
            self.recorder = None
        return self.recorder

    def check_readable(self) -> None:
        if self.is_edge:
            raise CaptureError(
                f"The last record of {self} was in a capture, where it only made edges. Record it "
                "with external=True to see it from outside that graph."
            )
        if self.recorder is not None and self.open_capture():
            raise CaptureError(f"The capture that recorded {self} is still open.")

    def is_done(self) -> bool:
        """Call it inside `Harmless`."""
        position = self.position
        done = is_complete(rt.cudaEventQuery, self.handle, self)
        if done and position and position is self.position and not self.recorded_elsewhere:
            timeline, tick = position
            if tick > timeline.reached:
                timeline.reached = tick
        return done

    def watch(self) -> tuple[Callable[[], bool], object, int]:
        """A test for the end of the work that it marks now, and that work's queue and position."""
        self.check_readable()
        position = self.position
        if position is None or self.recorded_elsewhere:
            return self.is_done, self, 0
        timeline, tick = position

        def finished() -> bool:
            if self.position is position and self.is_done() and self.position is position:
                return True
            # A later record, perhaps on another stream, has taken the event.
            return self.position is not position and timeline.has_reached(tick)

        return finished, timeline, tick

    def destroy(self) -> None:
        call("destroy", self, rt.cudaEventDestroy, self.handle)


class Event(Resource[Marker]):
    """A point in a stream's work, which streams and the host can wait for.

    With `timing=True` it also notes when the GPU got there, at a small cost.
    """

    __slots__ = ("_signals", "_timing")

    def __init__(self, timing: bool = False, *, device: DeviceLike = None) -> None:
        index = device_index(device)
        self._timing = bool(timing)
        # Its record and wait operations, which would take longer to make than to queue.
        self._signals: dict[object, Any] = {}
        super().__init__(Marker(index, self._timing), index)

    def close(self) -> None:
        self._state, self._signals = None, {}

    @property
    def timing(self) -> bool:
        return self._timing

    @property
    def handle(self) -> int:
        marker = self._open()
        marker.recorded_elsewhere = True
        return int(marker.handle)

    def record(self, stream: StreamLike) -> Self:
        """Mark the work queued on `stream` so far."""
        Queue.alias(lane_of(stream)).record(self)
        return self

    @property
    def done(self) -> bool:
        """Whether the marked work has finished. True before the first record."""
        marker = self._open()
        marker.check_readable()
        position = marker.position
        if position and position[1] <= position[0].reached and not marker.recorded_elsewhere:
            return True
        with Harmless():
            return marker.is_done()

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the marked work. Raises `WaitTimeoutError` after `timeout` seconds."""
        marker = self._open()
        finished, queue, _ = marker.watch()
        check_may_wait("wait for", self)
        wait_until(finished, timeout, self)
        raise_failures((queue,))

    def __await__(self) -> Generator[Any, None, None]:
        """Wait for the marked work, and let the event loop run meanwhile."""
        finished, queue, position = self._open().watch()
        check_may_wait("await", self)
        yield from wait_for_async(finished, queue, position).__await__()
        raise_failures((queue,))

    def elapsed_ms(self, start: Event) -> float:
        """Wait for `start` and this event, and return the GPU time between them.

        Raises:
            ValueError: If either event has no timing or has never been recorded, or if they are on
                different devices. A graph's record node counts only once it has run.
        """
        markers = instance(start, "start", Event)._open(), self._open()
        if start._device != self._device:
            raise ValueError(f"start must be on device {self._device}, got {start!r}")
        for event, marker in zip((start, self), markers, strict=True):
            if not marker.timing:
                raise ValueError(f"{event!r} keeps no time: create it with Event(timing=True)")
            if marker.position is None and not marker.recorded_elsewhere:
                raise ValueError(f"{event!r} has never been recorded")
            event.synchronize()
        handles = (marker.handle for marker in markers)
        try:
            return float(call("time", self, rt.cudaEventElapsedTime, *handles))
        except InvalidValueError as error:
            # Only CUDA knows whether a graph or another library has recorded an event.
            if error.name == "cudaErrorInvalidResourceHandle":
                error.args = (
                    f"Cannot measure the time from {start!r} to {self!r}: one of them has never "
                    "been recorded. A captured timer or an event record node records only when "
                    "its graph is replayed, so launch the graph before calling elapsed_ms().",
                )
            raise

    def _natives(self) -> tuple[Native, ...]:
        return (self._open(),)

    def _details(self) -> str:
        return "with timing" if self._timing else ""
