"""Ordering work with the streams of other libraries."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from ..runtime import OnDevice, call, failure, rt

# A stream's handle and its device.
type Place = tuple[int, int]
# For each library that shares an operand: what gives its current stream, and the device to ask for.
type Peer = tuple[Callable[[int], Any], int]
type Peers = set[Peer]

# The peer of an operand whose library does not expose its stream. Nothing can be ordered after our
# work on that operand, so the host waits for the work instead.
UNKNOWN_PEER: Peer = lambda device: None, -1

# CUDA takes an event's state at the wait, so one serves again at once.
spare_events: dict[int, list[Any]] = collections.defaultdict(list)


def places(peers: Peers, own: Place) -> set[Place]:
    """The peers' current streams, apart from `own`."""
    found = set()
    for current_stream, device in peers:
        if (stream := current_stream(device)) is not None:
            found.add((getattr(stream, "ptr", stream) or rt.cudaStreamLegacy, device))
    found.discard(own)
    return found


def is_capturing(place: Place) -> bool:
    """Whether using the stream would add to a capture, or invalidate one."""
    with OnDevice(place[1]):
        error, status = rt.cudaStreamIsCapturing(place[0])
    if error and error != rt.cudaError_t.cudaErrorStreamCaptureImplicit:
        raise failure(error, rt.cudaStreamIsCapturing, "use stream", hex(place[0]))
    return bool(error or status)


def order(first: Place, then: Place) -> None:
    """Make one stream's later work wait for another's work so far."""
    action, whom, spare = "order work with", "another library's stream", spare_events[first[1]]
    with OnDevice(first[1]):
        try:
            event = spare.pop()
        except IndexError:
            event = call(action, whom, rt.cudaEventCreateWithFlags, rt.cudaEventDisableTiming)
        try:
            call(action, whom, rt.cudaEventRecord, event, first[0])
            with OnDevice(then[1]):
                call(action, whom, rt.cudaStreamWaitEvent, then[0], event, 0)
        finally:
            spare.append(event)
