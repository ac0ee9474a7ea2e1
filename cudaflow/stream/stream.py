"""Streams."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn, Self, SupportsIndex

from ..errors import CaptureError
from ..graph.conditions import MOST_CASES
from ..graph.graph import Graph
from ..graph.nodes import After, ChildNode
from ..graph.state import check_label
from ..graph.structure import add_child, locked, state_of
from ..interop.handles import is_stream, stream_device, stream_handle
from ..interrupts import protected_block
from ..operations.builtin import delay_launch
from ..operations.callback import Call
from ..operations.kernel import KernelLike, as_launch
from ..operations.operation import Operation
from ..operations.signals import Record, Wait, link
from ..operations.transfer import Copy, Fill
from ..ownership import Lane, Native, check_may_wait, raise_failures, wait_for_async, wait_until
from ..resources import lanes
from ..resources.device import (
    DeviceLike,
    ResourceKind,
    ResourceSnapshot,
    device_index,
    resource_snapshot,
)
from ..resources.event import Event
from ..resources.memory import MemoryLike
from ..resources.resource import Queue, StreamLike, lane_of
from ..runtime import OnDevice, call, rt
from ..values import ShapeLike, integer
from . import conditionals, guest, libraries
from .capture import Capture, CaptureInfo, CaptureMode, capture_info, depend_on
from .conditionals import Driver, Switch
from .fork import fork
from .recording import Recording, recording_of
from .timer import Timer

_MOST_BRANCHES = 4096


def _after_waiting(lane: Lane) -> None:
    if lane.timeline.owes_trim and lane.capture() is None:
        lane.is_done()
    raise_failures((lane.timeline,))


class Stream(Queue):
    """A queue of GPU work, which runs in order.

    A lower `priority` is more urgent, and CUDA clamps it to `priority_range()`. A `blocking`
    stream takes turns with the legacy stream. In a capture, each verb's `label=` names its node.
    """

    __slots__ = ("_held_back", "_key", "_name")

    def __init__(
        self, priority: SupportsIndex = 0, blocking: bool = False, device: DeviceLike = None
    ) -> None:
        urgency = integer(priority, "priority", -(2**31), 2**31 - 1)
        self._adopt(lanes.create(device_index(device), bool(blocking), urgency))

    def _adopt(self, lane: Lane) -> Self:
        super().__init__(lane, lane.device)
        self._name, self._key = f"{int(lane.handle):#x}", lane.key
        # The lane, while a conditional's body has it.
        self._held_back: Lane | None = None
        return self

    @classmethod
    def _alias(cls, lane: Lane) -> Self:
        return object.__new__(cls)._adopt(lane)

    @classmethod
    def wrap(cls, stream: object, *, device: DeviceLike = None) -> Self:
        """Borrow another library's stream, or a handle of one, and hold the object given."""
        if isinstance(stream, Stream):
            return cls._alias(stream._open())
        where = stream_device(stream) if device is None else device
        return cls._alias(lanes.borrow(stream_handle(stream), stream, where))

    @classmethod
    def legacy(cls, device: DeviceLike = None) -> Self:
        """A device's default stream."""
        return cls.wrap(rt.cudaStreamLegacy, device=device)

    @classmethod
    def per_thread(cls, device: DeviceLike = None) -> Self:
        """This thread's own default stream. No other thread can use the object."""
        return cls.wrap(rt.cudaStreamPerThread, device=device)

    @staticmethod
    def priority_range(device: DeviceLike = None) -> tuple[int, int]:
        """The least and the most urgent priority."""
        with OnDevice(index := device_index(device)):
            least, most = call("describe device", index, rt.cudaDeviceGetStreamPriorityRange)
        return least, most

    # What it is

    def close(self) -> None:
        """Stop using it. The queued work still runs."""
        self._state = self._held_back = None

    @property
    def closed(self) -> bool:
        return self._state is None and self._held_back is None

    @property
    def handle(self) -> int:
        """The native handle.

        Other code may capture on it from now on, so each later operation asks CUDA first and
        records an event after, which costs two more native calls. A branch of a capture that has
        failed raises the capture's error, since work sent to the handle would run at once.
        """
        return lanes.publish(self._open())

    def __eq__(self, other: object) -> bool:
        """Return whether both stand for one native stream. A reused handle is another stream."""
        return self._key is other._key if isinstance(other, Stream) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key)

    def __cuda_stream__(self) -> tuple[int, int]:
        lanes.lend(self._open())
        return 0, self.handle

    def _ask(self, action: str, function: Callable[..., Any]) -> Any:
        lane = self._open()
        lane.check_not_capturing(action)
        with OnDevice(lane.device):
            return call(action, self, function, lane.handle)

    def _fact(self, name: str, read: Callable[[], Any]) -> Any:
        facts = self._open().facts
        if name not in facts:
            facts[name] = read()
        return facts[name]

    @property
    def id(self) -> int:
        """The id that profilers show."""
        return int(self._fact("id", lambda: self._ask("identify", rt.cudaStreamGetId)))

    @property
    def blocking(self) -> bool:
        return bool(
            self._fact("blocking", lambda: not self._ask("describe", rt.cudaStreamGetFlags))
        )

    @property
    def priority(self) -> int:
        with OnDevice(self._device):
            return int(call("describe", self, rt.cudaStreamGetPriority, self._open().handle))

    def resources(self, kind: ResourceKind = "sm") -> ResourceSnapshot:
        """The part of the device that this stream may use. It needs CUDA 13."""
        with OnDevice(self._device):
            return resource_snapshot("cudaStreamGetDevResource", self._open().handle, kind)

    def copy_attributes_from(self, source: StreamLike) -> None:
        """Take another stream's priority and other attributes."""
        lane, other = self._open(), lane_of(source)
        if lane.device != other.device:
            raise ValueError(f"{self!r} and {source!r} are on different devices")
        with OnDevice(lane.device):
            call("copy attributes to", self, rt.cudaStreamCopyAttributes, lane.handle, other.handle)
        lane.branches.clear()
        lane.facts["asked"] = lane.device, self.blocking, self.priority, ""

    # Work

    def _submit(self, operation: Operation, label: str | None) -> None:
        if label is not None:
            check_label(label)
        (self._state or self._refuse()).submit(operation, label)

    def launch(
        self,
        kernel: KernelLike,
        *args: object,
        grid: ShapeLike | None = None,
        block: ShapeLike | None = None,
        shared_bytes: SupportsIndex = 0,
        cooperative: bool = False,
        cluster: ShapeLike | None = None,
        label: str | None = None,
    ) -> None:
        """Run a kernel with checked arguments, or a bound one."""
        lane = self._state or self._refuse()
        kernel = as_launch(
            lane.device, kernel, args, grid, block, shared_bytes, cooperative, cluster
        )
        if label is not None:
            check_label(label)
        lane.submit(kernel, label)

    def copy(self, dst: MemoryLike, src: MemoryLike, *, label: str | None = None) -> None:
        """Copy between arrays of one shape and dtype.

        Outside a capture it waits for the stream if both are on the host, or one is a NumPy array
        other than a source of up to 64 KiB.
        """
        copy = Copy.create(self._device, dst, src)
        if copy.blocks and (lane := self._open()).capture() is None:
            # Here the wait answers Ctrl-C, and does not lock other threads out of the stream.
            timeline, tick = lane.timeline, lane.mark("copy on")
            wait_until(lambda: timeline.has_reached(tick), None, self)
        self._submit(copy, label)

    def fill(self, dst: MemoryLike, value: object, *, label: str | None = None) -> None:
        """Set every element to `value`, cast to the memory's dtype."""
        lane = self._state or self._refuse()
        once = (lane.capture() if lane.shared else lane.recorder) is None
        self._submit(Fill.create(self._device, dst, value, once=once), label)

    def call(self, fn: Callable[[], object], *, label: str | None = None) -> None:
        """Call `fn` on a background thread, before any later work. It must not use the GPU.

        An exception from it is raised by the next wait on this stream, or by this thread or task.
        """
        self._submit(Call.create(self._device, fn), label)

    def delay(self, seconds: float, *, label: str | None = None) -> None:
        """Hold up this stream's later work, and no other stream's."""
        self._open()
        self._submit(delay_launch(seconds, self._device), label)

    def record(
        self, event: Event | None = None, *, external: bool = False, label: str | None = None
    ) -> Event:
        """Mark the work queued so far with `event`, or with a new one, and return it.

        In a capture this only serves to make edges. With `external`, which a timing event implies,
        it makes a node, so that the host and other streams see each replay.
        """
        if event is None:
            event = Event(device=self._open().device)
        self._submit(Record.create(self._device, event, external), label)
        return event

    def wait(
        self, other: Event | StreamLike, *, external: bool = False, label: str | None = None
    ) -> None:
        """Hold later work until an event, or another stream's work so far, has finished.

        Waiting for captured work makes an edge, and brings this stream into that capture. With
        `external`, which a timing event implies, a capture gets a node that waits at each replay.
        """
        lane = self._state or self._refuse()
        if label is not None:
            check_label(label)
        if isinstance(other, Event):
            wait = Wait.create(self._device, other, external)
        elif is_stream(other):
            source = lane_of(other)
            if (own := recording_of(lane)) is not None and source.capture() is not own:
                own.dependencies(lane)
                raise CaptureError(
                    f"A capture cannot wait for {other!r}, which is outside it: wait before it."
                )
            wait = Wait(self._device, (), link(source), False)
        else:
            raise TypeError(f"A stream waits for an Event or a Stream, not {type(other).__name__}")
        recording = wait.marker.recorder and wait.marker.open_capture()
        if recording is not None and lane.capture() is None:
            recording.join(lane, recording.marks[wait.marker])
        else:
            lane.submit(wait, label)

    # Waiting

    @property
    def done(self) -> bool:
        """Whether all queued work has finished."""
        return self._open().is_done()

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait for the work queued so far. Raises `WaitTimeoutError` after `timeout` seconds."""
        lane = self._open()
        check_may_wait("wait for", self)
        timeline, tick = lane.timeline, lane.mark("wait for")
        wait_until(lambda: timeline.has_reached(tick), timeout, self)
        _after_waiting(lane)

    def __await__(self) -> Generator[Any, None, None]:
        """Wait for the work queued so far, and let the event loop run meanwhile."""
        lane = self._open()
        check_may_wait("await", self)
        timeline, tick = lane.timeline, lane.mark("await")
        yield from wait_for_async(lambda: timeline.has_reached(tick), timeline, tick).__await__()
        _after_waiting(lane)

    # Blocks

    @protected_block
    def current(self, *, ordered: bool = True) -> Iterator[Self]:
        """A block in which PyTorch and CuPy, if they are in use, queue their work on this stream.

        It starts after the work on their earlier streams, which wait for it at the end, unless
        `ordered` is false.
        """
        with libraries.current(self._open(), ordered):
            yield self

    def timer(self) -> Timer:
        """A block whose work is timed on the GPU: read `timer.elapsed_ms()` after it."""
        self._open()
        return Timer(self)

    def fork(self, n: SupportsIndex) -> contextlib.AbstractContextManager[tuple[Stream, ...]]:
        """`n` streams that start after this one's work so far, and that it waits for at the end."""
        return fork(self, integer(n, "n", 0, _MOST_BRANCHES))

    def capture(
        self,
        mode: CaptureMode = "thread_local",
        *,
        into: Graph | None = None,
        after: After = None,
        frameworks: bool = True,
    ) -> Capture:
        """A block whose work is recorded as a new graph, or `into` one `after` some of its nodes.

        `mode` says whose unsafe CUDA calls, such as allocating, invalidate the capture: every
        thread's ("global"), this one's ("thread_local"), or nobody's ("relaxed").

        With `frameworks`, PyTorch and CuPy are captured too if they are in use: this becomes their
        current stream, and the graph retains their allocations and operands.
        """
        return Capture(self, mode, into, after, bool(frameworks))

    # In a capture

    @property
    def capture_info(self) -> CaptureInfo:
        with OnDevice(self._device):
            return capture_info(self._open())

    def depend_on(self, after: After, *, replace: bool = False) -> None:
        """Add to the nodes that this capturing stream's next work comes after, or replace them."""
        depend_on(self._open(), after, replace)

    def add_child(self, graph: Graph, *, label: str | None = None) -> ChildNode:
        """Continue the capture with a copy of `graph`."""
        lane, source = self._open(), state_of(graph)
        recording: Recording = recording_of(lane, "add_child()")
        state = recording.state
        with locked(state, source):
            slot = recording.insert(lane, lambda after: add_child(state, source, after, label))
            node: ChildNode = recording.graph._node(slot)
        return node

    def if_(
        self, flag: Driver, *, label: str | None = None
    ) -> contextlib.AbstractContextManager[Stream]:
        """A block that each replay runs if the one-element array `flag` is not 0 at that point."""
        return conditionals.if_block(self, flag, label)

    def else_(self) -> contextlib.AbstractContextManager[Stream]:
        """A block that runs when the `if_` block just before it does not."""
        return conditionals.else_block(self)

    def while_(
        self, flag: Driver, *, label: str | None = None
    ) -> contextlib.AbstractContextManager[Stream]:
        """A block that repeats while `flag` is not 0. It is tested before every iteration."""
        return conditionals.while_block(self, flag, label)

    def switch(
        self, index: Driver, n: int, *, label: str | None = None
    ) -> contextlib.AbstractContextManager[Switch]:
        """A block of `n` cases, of which each replay runs the one that `index` names, if any."""
        return conditionals.switch_block(self, index, integer(n, "n", 1, MOST_CASES), label)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        self._held_back, self._state = self._open(), None
        try:
            yield
        finally:
            self._state, self._held_back = self._held_back, None

    def _refuse(self) -> NoReturn:
        if not self.closed:
            raise CaptureError(
                f"Cannot use {self!r} while its conditional block is open: send the work to the "
                "stream that the body's `with` gave."
            )
        super()._refuse()

    def _natives(self) -> tuple[Native, ...]:
        return (self._open(),)

    def _details(self) -> str:
        lane = self._state
        return self._name + (" capturing" if lane and lane.recorder else "")


Queue.alias, Lane.find_recorder = Stream._alias, guest.find_recording
