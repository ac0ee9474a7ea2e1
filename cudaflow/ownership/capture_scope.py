"""The capture blocks that the running code is inside."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..errors import CaptureError

if TYPE_CHECKING:
    from .native import Native

# By context, so that one task's capture does not restrict the loop's other tasks.
_scopes: contextvars.ContextVar[tuple[CaptureScope, ...]] = contextvars.ContextVar(
    "cudaflow captures", default=()
)


class CaptureScope:
    """The current thread or task's time in a capture block, from creation until `end`.

    Host waits are errors if it `is_strict`. `retain` makes the graph retain objects.
    """

    def __init__(self, is_strict: bool, retain: Callable[[Sequence[Native]], None]) -> None:
        self.is_strict, self.retain = is_strict, retain
        self.thread: int | None = threading.get_ident()
        _scopes.set((*get_capture_scopes(), self))

    def end(self) -> None:
        self.thread = None
        del self.retain  # Copies of the context may outlive the graph.
        _scopes.set(get_capture_scopes())


def get_capture_scopes() -> tuple[CaptureScope, ...]:
    scopes = _scopes.get()
    return scopes and tuple(scope for scope in scopes if scope.thread == threading.get_ident())


def make_default_stream_error(work: object) -> CaptureError:
    return CaptureError(
        f"Cannot send {work} to a default stream inside a capture: it would run now and be missing "
        "from the graph. Use the capturing stream, or move the work out of the block."
    )
