"""Creating native streams, and finding the one lane that stands for a borrowed handle."""

from __future__ import annotations

import collections
import threading
import weakref
from typing import Any

from ..interop.handles import stream_handle
from ..locks import Lock
from ..ownership import Kept, Lane, linger, lingering
from ..runtime import OnDevice, call, rt
from .device import DeviceLike, device_index

_lock = Lock(reentrant=True)
_per_thread = threading.local()
# By handle and, for the legacy stream, device. A released lane stays here while its work runs.
_known: weakref.WeakValueDictionary[tuple[int, int | None], Lane] = weakref.WeakValueDictionary()
# The streams that were lent and then closed, by device, flags, priority and purpose.
recycled: dict[tuple[int, bool, int, str], list[Any]] = collections.defaultdict(list)


def create(device: int, blocking: bool, priority: int, purpose: str = "") -> Lane:
    """Create a stream, or reuse a closed one that had the same `purpose`."""
    flags = rt.cudaStreamDefault if blocking else rt.cudaStreamNonBlocking
    with _lock:
        spare = recycled[device, blocking, priority, purpose]
        handle = spare.pop() if (was_lent := bool(spare)) else None
    if not was_lent:
        with OnDevice(device):
            handle = call("create", "a stream", rt.cudaStreamCreateWithPriority, flags, priority)
    lane = Lane(handle, device)
    lane.facts["asked"] = device, blocking, priority, purpose
    if was_lent:
        lend(lane)
    # CUDA will not tell these during a capture.
    lane.facts.update(blocking=blocking, id=call("identify", lane, rt.cudaStreamGetId, handle))
    return lane


def publish(lane: Lane) -> int:
    """The handle, for other code to use."""
    if not lane.published:
        with _lock:  # Finalizers take it, so nothing may wait for a lane while holding it.
            _known[lane.place[0], None] = lane
        lane.publish()
    return _hand_out(lane)


def lend(lane: Lane) -> int:
    """The handle, for a library that may remember it for ever, as autograd does.

    Such a stream is never destroyed. Once it is closed, it becomes a later `Stream`.
    """
    if lane.recycle is None and lane.owners is None:
        facts = lane.facts
        lane.recycle = lambda handle: recycled[facts["asked"]].append(handle)
        with _lock:
            _known[lane.place[0], None] = lane
    return _hand_out(lane)


def _hand_out(lane: Lane) -> int:
    if (recorder := lane.recorder) is not None:
        recorder.reveal(lane)
    return lane.place[0]


def known(handle: int) -> Lane | None:
    lane = _known.get((handle, None))
    return None if lane is None or lane.released else lane


def legacy(device: int) -> Lane:
    return borrow(rt.cudaStreamLegacy, None, device)


def borrow(handle: int, owner: object, device: DeviceLike) -> Lane:
    if handle == rt.cudaStreamPerThread:
        return _this_threads(device_index(device))
    is_legacy = handle in (0, rt.cudaStreamLegacy)
    key = (rt.cudaStreamLegacy, device_index(device)) if is_legacy else (handle, None)
    with _lock:
        lane = _known.get(key)
        if lane is None or lane.released:
            native = rt.cudaStream_t(key[0])
            index = key[1] if key[1] is not None else _device_of(native, device)
            lane = _known[key] = Lane(native, index, borrowed=True)
        if lane.owners is not None and not is_legacy:
            lane.owners.setdefault(type(owner), owner)
        return lane


def borrow_briefly(stream: object, device: DeviceLike) -> Lane:
    """For one call. The lane stays until the next sweep, since a loop would make it each time."""
    lane = borrow(stream_handle(stream), stream, device)
    # Not the lane itself, or a wait for what has been released would wait for all of its work.
    linger(lane, lingering.get(lane) or Kept(lane, lane.device))
    return lane


def _this_threads(device: int) -> Lane:
    lanes: dict[int, Lane] = vars(_per_thread).setdefault("lanes", weakref.WeakValueDictionary())
    if (lane := lanes.get(device)) is None or lane.released:
        lane = lanes[device] = Lane(rt.cudaStream_t(rt.cudaStreamPerThread), device, borrowed=True)
        lane.thread = threading.current_thread()
    return lane


def _device_of(native: object, device: DeviceLike) -> int:
    if call("wrap", "a stream", rt.cudaStreamIsCapturing, native):
        return device_index(device)  # Asking would invalidate the capture.
    actual = device_index(call("wrap", "a stream", rt.cudaStreamGetDevice, native))
    if device is not None and actual != (expected := device_index(device)):
        raise ValueError(f"The stream is on device {actual}, not {expected}")
    return actual
