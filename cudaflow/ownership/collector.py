"""Keeping Python's garbage collector away from captures and host callbacks.

Other libraries' finalizers free memory and destroy graphs. That invalidates a capture, and in a
host callback it waits for the device, which is waiting for the callback.
"""

from __future__ import annotations

import gc
import os
from typing import Any

from ..locks import Lock
from ..runtime import Harmless, is_allowed


class _GcPause:
    """Disables automatic collection while any holder needs that."""

    def __init__(self) -> None:
        self._lock = Lock(reentrant=True)
        self._holders: set[object] = set()
        self._was_enabled = False
        self._scope: Harmless | None = None

    def acquire(self, holder: object) -> None:
        with self._lock:
            if not self._holders:
                self._was_enabled = gc.isenabled()
                gc.disable()
                if self._relax_capture_mode not in gc.callbacks:
                    gc.callbacks.insert(0, self._relax_capture_mode)
            self._holders.add(holder)

    def release(self, holder: object) -> None:
        with self._lock:
            if holder in self._holders:
                self._holders.remove(holder)
                if not self._holders:
                    self._resume()

    def _resume(self) -> None:
        if self._scope is None:  # A collection on another thread still needs its "stop" call.
            gc.callbacks.remove(self._relax_capture_mode)
        if self._was_enabled:
            gc.enable()

    def _relax_capture_mode(self, phase: str, info: dict[str, Any]) -> None:
        """Make the finalizers of an explicit `gc.collect()` capture-safe."""
        if phase == "start" and self._scope is None and is_allowed():
            self._scope = Harmless()
            self._scope.__enter__()
        elif phase == "stop" and self._scope is not None:
            self._scope.restore()
            self._scope = None

    def reset_after_fork(self) -> None:
        """The holders' threads do not exist in the child."""
        self._lock = Lock(reentrant=True)
        for holder in self._holders.copy():
            self.release(holder)


gc_pause = _GcPause()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gc_pause.reset_after_fork)
