"""Making a stream the current one of PyTorch and CuPy, inside and outside a capture."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from ..errors import CudaflowError
from ..interop.framework import Framework
from ..interop.frameworks import FRAMEWORKS
from ..ownership import Lane, Peers, order, places
from ..resources import lanes
from .framework_capture import used_streams
from .recording import Recording, recording_of


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # For each open block, oldest first: the cleanups to run when it ends, last first.
        self.cleanups: dict[object, list[contextlib.ExitStack]] = {}


_thread_state = _ThreadState()


def get_active_frameworks() -> list[Framework]:
    return [framework for framework in FRAMEWORKS if framework.active]


@contextlib.contextmanager
def _set_current_stream(
    lane: Lane, frameworks: Sequence[Framework]
) -> Iterator[contextlib.ExitStack]:
    """Make `lane` current for a block. The yielded stack is closed when it stops being so.

    The current stream belongs to the thread, so asyncio tasks can end their blocks out of order.
    An earlier block's cleanup then waits for the end of the next block.
    """
    cleanups, cleanup = _thread_state.cleanups, contextlib.ExitStack()

    def restore_stream(restore: Callable[[], None]) -> None:
        if _thread_state.cleanups is cleanups:  # Another thread's current streams are its own.
            restore()

    cleanups[cleanup] = [cleanup]
    with contextlib.ExitStack() as stack:
        try:
            for framework in frameworks:
                cleanup.callback(restore_stream, framework.use(lanes.lend(lane), lane.device))
            yield cleanup
        finally:
            keys = list(cleanups)
            later_keys, due = keys[keys.index(cleanup) + 1 :], cleanups.pop(cleanup)
            if later_keys:
                cleanups[later_keys[0]][:0] = due
            else:
                for each in due:
                    stack.push(each)


def enter_captured_stream(
    lane: Lane, recording: Recording, frameworks: Sequence[Framework], block: contextlib.ExitStack
) -> None:
    """Send the work of `frameworks` on this thread to the capturing `lane` until `block` ends."""
    if frameworks:
        block.enter_context(_set_current_stream(lane, frameworks))
        if recording.libraries:
            recording.libraries.enter_stream(lane, frameworks, block)


@contextlib.contextmanager
def in_body(lane: Lane, recording: Recording) -> Iterator[None]:
    """The frameworks' stream may be another branch, which is not capturing while a body is open."""
    with contextlib.ExitStack() as block:
        if libraries := recording.libraries:
            enter_captured_stream(lane, recording, libraries.get_tracked_frameworks(), block)
        yield


def _run_at_exit(stack: contextlib.ExitStack, function: Callable[[], None]) -> None:
    """Like `stack.callback`, but its error does not replace an exception that is on its way."""

    def run(exc_type: object, *_: object) -> None:
        with contextlib.suppress(*([CudaflowError] if exc_type else [])):
            function()

    stack.push(run)


@contextlib.contextmanager
def current(lane: Lane, ordered: bool) -> Iterator[None]:
    frameworks = get_active_frameworks()
    peers: Peers = {(framework.current_stream, lane.device) for framework in frameworks if ordered}
    recording: Recording | None = recording_of(lane)
    with contextlib.ExitStack() as block:
        if recording is not None:
            others = recording.among(places(peers, lane.place))
            recording.follow(lane, others)
            enter_captured_stream(lane, recording, frameworks, block)
            _run_at_exit(block, lambda: recording.lead(lane, others))
        elif frameworks:
            _enter_stream(lane, frameworks, peers, block)
        yield


def _enter_stream(
    lane: Lane, frameworks: Sequence[Framework], peers: Peers, block: contextlib.ExitStack
) -> None:
    earlier = lane.streams_of(peers)
    for place in earlier:
        order(place, lane.place)
    cleanup = block.enter_context(_set_current_stream(lane, frameworks))
    used_streams.add(lane.place[0])
    lane.share()  # The frameworks may begin a capture on it.
    cleanup.callback(lane.share, -1)

    def order_earlier_streams() -> None:
        for place in earlier:
            order(lane.place, place)

    _run_at_exit(cleanup, order_earlier_streams)
