"""Timing a block of a stream's work."""

from __future__ import annotations

from typing import Self

from ..resources.event import Event
from ..resources.resource import Queue


class Timer:
    """The GPU time of the work queued in a `with` block. In a capture, it times each replay."""

    def __init__(self, stream: Queue) -> None:
        self._stream = stream
        self._start, self._end = (Event(timing=True, device=stream.device) for _ in range(2))

    def __enter__(self) -> Self:
        self._stream.record(self._start)
        return self

    def __exit__(self, exc_type: object, *exc_info: object) -> None:
        if exc_type is None:
            self._stream.record(self._end)

    def elapsed_ms(self) -> float:
        """Wait for the work, and return its time.

        Raises:
            ValueError: If the block has not ended, or was captured and has not been replayed.
        """
        return self._end.elapsed_ms(self._start)

    def __repr__(self) -> str:
        return f"<Timer on {self._stream!r}>"
