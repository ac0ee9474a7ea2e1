"""Blocking the host until the GPU has got somewhere.

Waits poll. CUDA's own blocking calls take no timeout and do not answer Ctrl-C.
"""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Awaitable, Callable

from ..errors import CaptureError, WaitTimeoutError
from ..interrupts import interruptible
from ..runtime import Harmless, rt
from .capture_scope import get_capture_scopes

# Short waits spin, because even the shortest sleep adds 60 µs or more.
_SPIN_SECONDS = 0.005
_LONGEST_SLEEP = 0.002


def check_may_wait(action: str, subject: object) -> None:
    """Refuse to wait inside this thread's capture, where a wait is never part of the graph."""
    scopes = get_capture_scopes()
    if not scopes or not any(scope.is_strict for scope in scopes):
        return
    relaxed = rt.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed
    _, mode = rt.cudaThreadExchangeStreamCaptureMode(relaxed)
    rt.cudaThreadExchangeStreamCaptureMode(mode)
    if mode != relaxed:
        raise CaptureError(
            f"Cannot {action} {subject} inside a capture, whose work has not run yet. Move the "
            "call out of the block, or capture with mode='relaxed' if it concerns other work."
        )


def deadline_after(timeout: float | None) -> float:
    """When a wait that starts now runs out, on the clock of `time.monotonic`."""
    if timeout is None:
        return math.inf
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be zero or more seconds, not {timeout!r}")
    return time.monotonic() + float(timeout)


@interruptible
def wait_until(finished: Callable[[], bool], timeout: float | None, subject: object) -> None:
    """Poll `finished`, inside `Harmless`, until it is true."""
    deadline = deadline_after(timeout)
    with Harmless():
        if finished():
            return
        began = time.monotonic()
        while not finished():
            now = time.monotonic()
            if now >= deadline:
                raise WaitTimeoutError(f"Still waiting for {subject} after {timeout} seconds")
            if now - began > _SPIN_SECONDS:
                time.sleep(min((now - began) / 50, _LONGEST_SLEEP))


def wait_for_async(finished: Callable[[], bool], queue: object, position: int) -> Awaitable[None]:
    from .awaiting import await_until  # Importing asyncio would slow down every program's start.

    return await_until(finished, queue, position)
