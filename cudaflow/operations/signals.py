"""Recording and waiting for events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from ..ownership import Lane, Native
from ..resources.event import Event, Marker
from ..runtime import failure, rt
from ..values import instance, record
from .operation import Operation
from .params import EventParams


@record
class _Signal(Operation):
    marker: Marker
    # In a capture: whether it makes a node, and not only edges.
    external: bool

    @classmethod
    def create(cls, device: int, event: object, external: bool = True) -> Self:
        checked = event if type(event) is Event else instance(event, "event", Event)
        key = cls, device, not external
        signal: Self | None = checked._signals.get(key)
        if signal is None or checked._state is None:
            # No natives: CUDA itself keeps an event until the queued records and waits are over.
            marker = checked._open()
            signal = checked._signals[key] = cls(
                device, (), marker, bool(external) or marker.timing
            )
        return signal

    @classmethod
    def revised(cls, old: Self | None, device: int, /, event: object) -> Self:
        return cls.create(device, event)

    @property
    def form(self) -> str:
        return self.kind

    @property
    def held(self) -> Sequence[Native]:
        return (self.marker,)

    @property
    def params(self) -> EventParams:
        return EventParams(has_event=True)

    def _arguments(self) -> tuple[Any, ...]:
        return (self.marker.handle,)

    def __repr__(self) -> str:
        return f"a {self.kind} of {self.marker}"


@record
class Record(_Signal):
    kind = "record"

    def __attrs_post_init__(self) -> None:
        if self.marker.device != self.device:
            raise ValueError(
                f"Cannot record an event of device {self.marker.device} on device {self.device}"
            )

    def enqueue(self, lane: Lane) -> None:
        marker = self.marker
        marker.position = None
        (error,) = rt.cudaEventRecord(marker.handle, lane.handle)
        if error:
            raise failure(error, rt.cudaEventRecord, "record", marker)
        marker.recorder, marker.is_edge = None, False
        marker.position = lane.timeline, lane.timeline.advance()

    def _arguments(self) -> tuple[Any, ...]:
        self.marker.recorded_elsewhere, self.marker.is_edge = True, False
        return (self.marker.handle,)


@record
class Wait(_Signal):
    kind = "wait"

    def enqueue(self, lane: Lane) -> None:
        marker = self.marker
        if marker.is_edge or marker.recorder is not None:
            marker.check_readable()
        (error,) = rt.cudaStreamWaitEvent(lane.handle, marker.handle, 0)
        if error:
            raise failure(error, rt.cudaStreamWaitEvent, "wait for", marker)


def link(lane: Lane) -> Marker:
    """Mark the work on `lane`, for waits that follow at once. Then its event serves again.

    Unlike `order`, this goes through the lanes, so in a capture it makes edges.
    """
    if lane.link is None:
        lane.link = Record(lane.device, (), Marker(lane.device, timing=False), False)
    work: Record = lane.link
    lane.submit(work)
    return work.marker
