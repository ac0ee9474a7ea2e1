"""PyTorch's calls that wait for the device while holding the GIL.

A queued Python callback needs the GIL, and the device is waiting for it, so such a call would
deadlock. Each one is made to wait for the queued callbacks first, with the GIL released.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...runtime import Harmless

# Functions of `torch._C`. Older versions lack some.
_BLOCKING_FUNCTIONS = "_accelerator_emptyCache", "_accelerator_emptyHostCache"


def _wait_before(function: Callable[..., Any], wait: Callable[[], None]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        wait()
        return function(*args, **kwargs)

    return wrapper


@functools.cache
def _wrap_blocking_calls(wait: Callable[[], None]) -> None:
    for name in _BLOCKING_FUNCTIONS:
        if function := getattr(torch._C, name, None):
            setattr(torch._C, name, _wait_before(function, wait))
    pool_type = torch.cuda.MemPool
    pool_type.__del__ = _wait_before(getattr(pool_type, "__del__", lambda pool: None), wait)


@functools.cache
def prevent_deadlocks(device: int, wait: Callable[[], None]) -> None:
    """Prepare for callbacks on `device`. `wait` blocks until all queued callbacks have run."""
    if torch.backends.cuda.is_built():
        _wrap_blocking_calls(wait)
        # PyTorch creates all of a device's streams with the first, in a type that has no hook.
        wait()
        with Harmless(device):
            torch.cuda.Stream()
