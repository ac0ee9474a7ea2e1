"""Streams that branch off another and always come back to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import CudaflowError
from ..graph.state import Dependencies
from ..interrupts import protected_block
from ..operations.signals import Wait, link
from ..ownership import Lane, get_capture_scopes, make_default_stream_error
from ..resources import lanes
from .recording import recording_of

if TYPE_CHECKING:
    from .stream import Stream


@protected_block
def fork(stream: Stream, count: int) -> Iterator[tuple[Stream, ...]]:
    # The join goes by the lanes, since the user may close any of the streams in the block.
    parent = stream._alias(stream._open())
    branches = [_branch(parent) for _ in range(count)]
    streams = tuple(map(stream._alias, branches))
    start: Dependencies = {}
    try:
        start = _spread(parent, streams)
        yield streams
    except BaseException:
        with contextlib.suppress(CudaflowError):
            _gather(parent, branches, start)
        raise
    else:
        _gather(parent, branches, start)
    finally:
        for closing in parent, *streams:
            closing.close()
        branches.clear()


def _branch(parent: Stream) -> Lane:
    """A past fork's stream, with its launchers, unless another capture has it; or a new one."""
    lane = parent._open()
    with contextlib.suppress(IndexError):
        while (spare := lane.branches.pop()).recorder not in (None, lane.recorder):
            pass
        return spare
    branch = lanes.create(lane.device, False, parent.priority)
    branch.root_timeline = lane.root_timeline
    return branch


def _spread(parent: Stream, streams: tuple[Stream, ...]) -> Dependencies:
    """Start the streams, and return the nodes that they come after in a capture."""
    lane = parent._open()
    start: Dependencies = {}
    if (recording := recording_of(lane)) is not None:
        start = recording.dependencies(lane)
        for stream in streams:
            recording.join(stream._open(), start)
    elif lane.is_default and get_capture_scopes():
        raise make_default_stream_error("a fork")
    else:
        wait = Wait(lane.device, (), link(lane), False)
        for stream in streams:
            stream._open().submit(wait)
    return start


def _gather(parent: Stream, branches: list[Lane], start: Dependencies) -> None:
    lane = parent._open()
    if (recording := recording_of(lane)) is not None:
        recording.gather(lane, branches, start)
    else:
        for branch in branches:
            parent.wait(parent._alias(branch))
    lane.branches += branches
