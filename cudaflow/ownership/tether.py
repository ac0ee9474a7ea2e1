"""Keeping natives alive for as long as another library's graph needs them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ..runtime import call, rt
from .native import Native

# CUDA reports that a graph, its copies, executables and launches have all gone by calling a C
# function on one of its own threads, possibly after the interpreter has shut down. Releasing one of
# CPython's raw locks is safe even then, which no Python callback is.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_UNLOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


class Tether(Native):
    """Calls `let_go` when CUDA is done with a graph. Create it, then drop it."""

    __slots__ = ("_is_cut", "let_go")

    @property
    def tethered(self) -> bool:
        return True

    def __init__(self, graph: Any, device: int, let_go: Callable[[], object]) -> None:
        super().__init__(_new_lock(), device)
        self.let_go, self._is_cut = let_go, False
        action = "tie resources to", "a borrowed graph"
        no_sync = int(rt.cudaUserObjectFlags.cudaUserObjectNoDestructorSync)
        tie = call(*action, rt.cudaUserObjectCreate, self.handle, _UNLOCK, 1, no_sync)
        _try_lock(self.handle, 0)
        try:
            call(*action, rt.cudaGraphRetainUserObject, graph, tie, 1, 0)
        finally:
            rt.cudaUserObjectRelease(tie, 1)

    def is_unused(self) -> bool:
        self._is_cut = self._is_cut or bool(_try_lock(self.handle, 0))
        return self._is_cut

    def destroy(self) -> None:
        # Not freed while CUDA's thread may still be returning from the release.
        _spent.append(self.handle)
        if len(_spent) > 64:
            _free_lock(_spent.pop(0))
        self.let_go()


_spent: list[int] = []
