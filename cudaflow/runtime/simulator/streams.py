"""Streams, events and capture."""

from __future__ import annotations

import itertools
import threading
from typing import Any

from ..bindings import rt
from . import scheduler, work
from .api import Handled, Refusal, api, expect, this_thread
from .devices import COUNT, MOST_URGENT
from .graphs import PLAIN, Data, Graph, Node, edge_data, native_edge_data
from .scheduler import Task

_GLOBAL, _RELAXED = 0, 2
_ids = itertools.count(1)


class Capture:
    def __init__(self, graph: Graph, origin: Stream, mode: int) -> None:
        self.graph, self.origin, self.mode = graph, origin, mode
        self.id, self.thread, self.valid = next(_ids), threading.get_ident(), True
        self.streams = [origin]

    def invalidate(self, code: int) -> Refusal:
        self.valid = False
        return Refusal(code)


_captures: list[Capture] = []


def unsafe() -> None:
    """Begin a call that a capture cannot follow."""
    mode = this_thread.capture_mode
    for capture in _captures if mode != _RELAXED else ():
        own = capture.thread == threading.get_ident()
        if capture.mode != _RELAXED if own else capture.mode == mode == _GLOBAL:
            raise capture.invalidate(900)


class Stream(Handled, native="cudaStream_t"):
    def __init__(self, device: int, flags: int = 0, priority: int = 0) -> None:
        self.device, self.flags, self.priority, self.id = device, flags, priority, next(_ids)
        self.last: Task | None = None
        self.capture: Capture | None = None
        self.frontier: dict[Node, Data] = {}

    @classmethod
    def named(cls, handle: Any) -> Stream:
        device = this_thread.device
        if int(handle) == rt.cudaStreamPerThread:
            own: dict[int, Stream] = vars(this_thread).setdefault("streams", {})
            return own.get(device) or own.setdefault(device, cls(device).register())
        return _legacy[device] if int(handle) <= rt.cudaStreamLegacy else cls.of(handle)

    @classmethod
    def uncaptured(cls, handle: Any) -> Stream:
        """The stream, for a call that cannot be captured."""
        stream = cls.named(handle)
        if stream.capture:
            raise stream.capture.invalidate(900)
        return stream

    def _peers(self) -> list[Stream]:
        """The streams that it takes turns with."""
        if self is not _legacy[self.device]:
            return [] if self.flags else [_legacy[self.device]]
        return [s for s in self.live.values() if s.device == self.device and not s.flags]

    def tail(self) -> list[Task | None]:
        """What its next work waits for."""
        peers = self._peers()
        for peer in peers:
            if peer.capture:
                raise peer.capture.invalidate(906)
        return [self.last, *(peer.last for peer in peers)]

    def submit(self, job: work.Work, after: Task | None = None) -> None:
        if self.capture:
            expect(self.capture.valid, 901)
            self.frontier = {self.capture.graph.add(job, self.frontier): PLAIN}
        elif job.kind == work.HOST:  # A call that the stream did not wait for would be dangling.
            scheduler.defer_sigint(self._append, (job, after))
        else:
            self._append((job, after))

    def _append(self, item: tuple[work.Work, Task | None]) -> None:
        job, after = item
        self.last = Task(job.action, [*self.tail(), after], on_host=job.kind == work.HOST)


_legacy = [Stream(device) for device in range(COUNT)]

api(1, name="cudaStreamGetPriority")(lambda handle: Stream.named(handle).priority)
api(1, name="cudaStreamGetFlags")(lambda handle: Stream.uncaptured(handle).flags)
api(1, name="cudaStreamGetId")(lambda handle: Stream.uncaptured(handle).id)
api(1, name="cudaStreamGetDevice")(lambda handle: Stream.uncaptured(handle).device)
api(name="cudaStreamDestroy")(lambda handle: Stream.of(handle).unregister())
api(name="cudaLaunchHostFunc")(lambda s, *call: Stream.named(s).submit(work.host(*call)))


@api(1)
def cudaStreamCreateWithPriority(flags: int, priority: int) -> Any:
    return Stream(this_thread.device, flags, min(max(priority, MOST_URGENT), 0)).register().handle


@api()
def cudaStreamCopyAttributes(target: Any, source: Any) -> None:
    Stream.named(target).priority = Stream.named(source).priority


@api()
def cudaStreamQuery(handle: Any) -> None:
    stream = Stream.uncaptured(handle)
    unsafe()
    expect(all(map(scheduler.poll, stream.tail())), 600)


@api()
def cudaStreamSynchronize(handle: Any) -> None:
    stream = Stream.uncaptured(handle)
    unsafe()
    scheduler.finish(Task(None, stream.tail()))


@api()
def cudaDeviceSynchronize() -> None:
    for capture in _captures:
        capture.valid = False
    expect(not _captures, 900)
    scheduler.finish_everything()


class Event(Handled, native="cudaEvent_t"):
    def __init__(self, flags: int) -> None:
        self.device, self.timing = this_thread.device, not flags & rt.cudaEventDisableTiming
        self.task: Task | None = None
        self.captured: tuple[Capture, dict[Node, Data]] | None = None

    @classmethod
    def uncaptured(cls, handle: Any) -> Event:
        event = cls.of(handle)
        if event.captured:
            raise event.captured[0].invalidate(907 if event.captured[0] in _captures else 1)
        return event


api(1, name="cudaEventCreateWithFlags")(lambda flags: Event(flags).register().handle)
api(name="cudaEventDestroy")(lambda handle: Event.of(handle).unregister())


@api()
def cudaEventRecord(handle: Any, on: Any) -> None:
    event, stream = Event.of(handle), Stream.named(on)
    expect(event.device == stream.device, 400)
    if stream.capture:
        expect(stream.capture.valid, 901)
        event.captured = stream.capture, dict(stream.frontier)
    else:
        stream.submit(work.Work(work.RECORD))
        event.task, event.captured = stream.last, None


@api()
def cudaStreamWaitEvent(on: Any, handle: Any, flags: int) -> None:
    event, stream = Event.of(handle), Stream.named(on)
    if not event.captured:
        if stream.capture:
            raise stream.capture.invalidate(905)
        return stream.submit(work.Work(work.WAIT), event.task)
    capture, frontier = event.captured
    expect(capture in _captures)
    expect(capture.valid, 901)
    if stream.capture is None:
        stream.capture, stream.frontier = capture, {}
        capture.streams.append(stream)
    elif stream.capture is not capture:
        capture.valid = False
        raise stream.capture.invalidate(902)
    stream.frontier |= frontier
    return None


@api()
def cudaEventQuery(handle: Any) -> None:
    event = Event.uncaptured(handle)
    unsafe()
    expect(scheduler.poll(event.task), 600)


@api(1)
def cudaEventElapsedTime(*handles: Any) -> float:
    start, end = (event.task if event.timing else None for event in map(Event.uncaptured, handles))
    if start is None or end is None:
        raise Refusal(400)
    expect(start.done and end.done, 600)
    return 1000 * (end.time - start.time)


@api(1, survives_faults=True)
def cudaThreadExchangeStreamCaptureMode(mode: Any) -> Any:
    previous, this_thread.capture_mode = this_thread.capture_mode, int(mode)
    return rt.cudaStreamCaptureMode(previous)


@api()
def cudaStreamBeginCaptureToGraph(on: Any, into: Any, *args: Any) -> None:
    stream, graph, (nodes, data, count, mode) = Stream.named(on), Graph.of(into), args
    expect(stream not in _legacy, 900)
    expect(not stream.capture and not graph.capturing, 401)
    stream.frontier = dict(zip(graph.members(nodes), edge_data(data, count), strict=True))
    stream.capture, graph.capturing = Capture(graph, stream, int(mode)), True
    _captures.append(stream.capture)


@api()
def cudaStreamUpdateCaptureDependencies(on: Any, nodes: Any, data: Any, *args: int) -> None:
    stream, (count, replace) = Stream.named(on), args
    if stream.capture is None:
        raise Refusal(401)
    expect(stream.capture.valid, 901)
    given = dict(zip(stream.capture.graph.members(nodes), edge_data(data, count), strict=True))
    stream.frontier = given if replace else stream.frontier | given


@api(1)
def cudaStreamIsCapturing(on: Any) -> Any:
    stream = Stream.named(on)
    expect(not any(peer.capture for peer in stream._peers()), 906)
    return rt.cudaStreamCaptureStatus(2 - stream.capture.valid if stream.capture else 0)


@api(6)
def cudaStreamGetCaptureInfo(on: Any) -> Any:
    stream, status = Stream.named(on), cudaStreamIsCapturing(on)
    if not (stream.capture and stream.capture.valid):
        return status, 0, rt.cudaGraph_t(0), [], [], 0
    nodes = [node.handle for node in stream.frontier]
    data = list(native_edge_data(stream.frontier.values()))
    return status, stream.capture.id, stream.capture.graph.handle, nodes, data, len(nodes)


@api(1, survives_faults=True)
def cudaStreamEndCapture(on: Any) -> Any:
    stream = Stream.named(on)
    if (capture := stream.capture) is None:
        raise Refusal(401)
    if stream is not capture.origin:
        raise capture.invalidate(903)
    _captures.remove(capture)
    capture.graph.capturing = False
    for member in capture.streams:
        member.capture = None
    try:
        expect(capture.mode == _RELAXED or capture.thread == threading.get_ident(), 908)
        expect(capture.valid, 901)
        ends = (node for member in capture.streams for node in member.frontier)
        expect(all(node.after or node in stream.frontier for node in ends), 904)
    except Refusal:
        capture.graph.destroy()  # Even one that the caller brought.
        raise
    return capture.graph.handle
