"""The interface between cudaflow and a GPU framework that the program has imported."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Protocol


class CaptureContext(Protocol):
    """One of cudaflow's captures, as the frameworks see it. Streams are raw handles."""

    device: int
    # Closed when the capture has ended, and when its graph and executables have been destroyed.
    until_end: contextlib.ExitStack
    until_destroyed: contextlib.ExitStack
    # Called before each launch. They may raise to reject it.
    launch_checks: list[Callable[[], object]]

    def allocate(self, nbytes: int) -> tuple[int, object]:
        """Return the address and the owner of new device memory."""

    def has_stream(self, stream: int, device: int) -> bool:
        """Return whether `stream` is in this capture."""

    def check_work(self, stream: int, device: int, work: object) -> None:
        """Raise `CaptureError` if `work` on `stream` would wrongly be recorded or left out."""

    def fail(self, reason: str) -> None:
        """Make the capture raise `CaptureError` when it ends."""

    def create_private_stream(self, stream: int, purpose: str) -> int:
        """Return a stream with the priority of `stream`, which no other live graph has."""

    def get_stream_owner(self, private_stream: int) -> object:
        """Return an object that keeps `private_stream` from being reused while it is alive."""

    def redirect(self, stream: int, private_stream: int) -> contextlib.AbstractContextManager[None]:
        """Return a block whose work on `private_stream` is captured as if it were on `stream`."""


class CaptureParticipant(Protocol):
    """One framework's part in a capture."""

    # Whether the graph must retain `until_destroyed` even if it has no node of the framework's.
    has_operands: bool

    def track_thread(self) -> contextlib.AbstractContextManager[object]:
        """Return a block in which this thread's allocations and operands go to the graph."""

    def enter_stream(self, is_used: bool) -> contextlib.AbstractContextManager[object]:
        """Return a block for the time that a stream of the capture is the current one.

        `is_used` tells whether the framework has had that stream before.
        """

    def discard(self) -> None:
        """Note that the graph has none of the framework's work."""


class Framework:
    name: ClassVar[str]

    def __init__(self) -> None:
        self._wrapped = functools.lru_cache(self._wrap)

    @property
    def module(self) -> Any:
        return sys.modules.get(self.name)

    @property
    def active(self) -> bool:
        """Whether it uses the GPU that cudaflow does. The simulator's handles would crash it."""
        raise NotImplementedError

    def current_stream(self, device: int) -> object:
        """This thread's, as a handle or as an object that owns one. None unless `active`."""
        raise NotImplementedError

    def _wrap(self, handle: int, device: int) -> Any:
        """Its own object for a stream, which owns nothing."""
        raise NotImplementedError

    def use(self, handle: int, device: int) -> Callable[[], None]:
        """Make a stream this thread's current one on `device`, and return what undoes that."""
        raise NotImplementedError

    def join_capture(self, context: CaptureContext) -> CaptureParticipant:
        raise NotImplementedError
