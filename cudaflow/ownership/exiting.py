"""Ending the process. A callback into an interpreter that has gone would crash it."""

from __future__ import annotations

import atexit
import contextlib
import threading

from ..errors import FatalDeviceError, NotPermittedError
from ..runtime import Harmless, is_allowed, rt
from . import release
from .callback_errors import log_callback_errors
from .timeline import have_reached
from .waiting import wait_until

# The devices on which other libraries' graphs may call Python.
synchronize_at_exit: set[int] = set()
# The thread that is ending the process, from when it starts to wait for callbacks.
_exiting: list[int] = []


def check_not_exiting() -> None:
    """Before work that calls Python, which the exit would never finish waiting for, or miss."""
    if threading.get_ident() in _exiting:
        raise NotPermittedError(
            "Python is exiting, and may be gone before this host callback runs. Queue it from an "
            "atexit handler, and not from a finalizer."
        )
    if _exiting:
        raise SystemExit  # It quietly ends a daemon thread, as Python is about to.


def wait_for_callbacks() -> None:
    """Wait for those that are queued now. A daemon thread may never stop adding more."""
    if is_allowed() and (ticks := release.ticks_of(lambda native: native.calls_python)):
        with contextlib.suppress(FatalDeviceError):
            wait_until(lambda: have_reached(ticks), None, "host callbacks")


def _finish_callbacks() -> None:
    if not is_allowed():
        return
    wait_for_callbacks()
    for device in synchronize_at_exit:
        with Harmless(device):
            rt.cudaDeviceSynchronize()
    log_callback_errors()


class _ExitHandler:
    """Waits for callbacks twice: before older handlers close their files, and after all handlers.

    `atexit` drops its handlers once it has called them all, and before other threads are stopped.
    """

    _was_called = False  # They can also be dropped uncalled, as in a worker of `multiprocessing`.

    def __call__(self) -> None:
        self._was_called = True
        _finish_callbacks()

    def __del__(self) -> None:
        if self._was_called:
            _exiting.append(threading.get_ident())
            try:
                _finish_callbacks()
            finally:
                release.stop()


atexit.register(_ExitHandler())
