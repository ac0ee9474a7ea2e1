"""The thread's current device and capture mode, and the scopes that change them for a block."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .bindings import rt
from .calls import call, device_count, failure
from .process import barred, check_allowed

_GLOBAL = rt.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal
_RELAXED = rt.cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed
# These follow the thread's current device.
_CUDA_LIBRARIES = "torch", "cupy", "jax", "numba", "tensorflow", "warp", "cuda.core"

# The devices that the program has named or defaulted to.
used_devices: set[int] = set()


class _ThreadState(threading.local):
    # The device that CUDA has as current while, for cudaflow's callers, device 0 is.
    unrestored_device: int | None = None


_thread_state = _ThreadState()


def is_current(device: int) -> bool:
    return device_count() == 1 or bool(rt.cudaGetDevice()[1] == device)


def _has_other_library() -> bool:
    return not sys.modules.keys().isdisjoint(_CUDA_LIBRARIES)


def get_current_device() -> int:
    device: int = call("find", "the current device", rt.cudaGetDevice)
    return 0 if device == _thread_state.unrestored_device and not _has_other_library() else device


def select_device(device: int) -> None:
    _thread_state.unrestored_device = None
    call("select device", device, rt.cudaSetDevice, device)


def restore_device(device: int) -> None:
    """Select `device` again, unless it is only CUDA's default and nothing could be using it.

    cudaSetDevice creates a context, which takes hundreds of MiB, and the runtime cannot return a
    thread to having none.
    """
    if device or device in used_devices or _has_other_library():
        select_device(device)
    else:
        _thread_state.unrestored_device = call("find", "the current device", rt.cudaGetDevice)


class _Scope:
    """Changes the thread's device or capture mode for a block. Ctrl-C may follow any call here."""

    __slots__ = ("_device", "_exit_reference", "_mode", "_previous")

    def __init__(self, device: int | None = None) -> None:
        self._device = device
        self._mode: Any = None
        self._previous: int | None = None

    def _switch(self, device: int) -> None:
        self._previous = get_current_device()
        select_device(device)

    def restore(self, *_: object) -> None:
        if self._mode is not None:
            rt.cudaThreadExchangeStreamCaptureMode(self._mode)
        if self._previous is not None:
            restore_device(self._previous)
        self._exit_reference: object = None

    def _create_exit(self) -> Callable[..., None]:
        """Return a `restore` that runs again if it is interrupted, even before its first line.

        Only the `with` statement refers to the result, and drops it as the exception passes.
        """
        exit_function = functools.partial(self.restore)
        self._exit_reference = weakref.ref(exit_function, self.restore)
        return exit_function


class OnDevice(_Scope):
    """Makes a device current for a block, then puts the caller's back."""

    __slots__ = ()

    def __enter__(self) -> None:
        if self._device is not None and not is_current(self._device):
            self._switch(self._device)

    @property
    def __exit__(self) -> Callable[..., None]:
        return self.restore if self._device is None or device_count() == 1 else self._create_exit()


class Harmless(_Scope):
    """A block whose calls cannot invalidate a capture, whichever library or thread began it.

    Allocating, freeing, querying and instantiating all would, unless the thread's capture mode is
    relaxed. `device`, if given, is current in the block.
    """

    __slots__ = ()

    def __enter__(self) -> None:
        if barred:
            check_allowed()
        if self._device is not None and not is_current(self._device):
            self._switch(self._device)
        self._mode = _GLOBAL  # CUDA's default, in case Ctrl-C takes the answer.
        error, self._mode = rt.cudaThreadExchangeStreamCaptureMode(_RELAXED)
        if error:
            raise failure(error, rt.cudaThreadExchangeStreamCaptureMode, "relax", "this thread")

    __exit__ = property(_Scope._create_exit)
