"""Checked calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..errors import CudaError, NotSupportedError, from_code
from .bindings import BINDINGS_VERSION, rt
from .process import bar_forked_children, barred, check_allowed


def failure(error: Any, function: Callable[..., Any], action: str, subject: object) -> CudaError:
    """The exception for `error`, returned by `function` in an attempt to `action` `subject`."""
    meaning = rt.cudaGetErrorString(error)[1].decode()
    return from_code(int(error), error.name, meaning, function.__name__, f"{action} {subject}")


def call(action: str, subject: object, function: Callable[..., Any], *args: Any) -> Any:
    """Call a runtime function and return its one output, or the tuple of them.

    `subject` is formatted only on failure.
    """
    if barred:
        check_allowed()
    result = function(*args)
    if result[0]:
        raise failure(result[0], function, action, subject)
    return result[1] if len(result) == 2 else result[1:]


def require(name: str, version: str, purpose: str) -> Callable[..., Any]:
    """A runtime function that came with CUDA `version`, raising where it is too new to call."""
    too_old = f"{purpose} needs a driver and bindings for CUDA {version} or later"
    if not hasattr(rt, name):
        raise NotSupportedError(f"{too_old}; these bindings are {BINDINGS_VERSION}.")

    def checked(*args: Any) -> Any:
        try:
            return call("get", purpose.lower(), getattr(rt, name), *args)
        except NotSupportedError as error:
            error.args = (f"{too_old}. {error}",)
            raise

    return checked


@functools.cache
def device_count() -> int:
    """Start CUDA and count the devices. Raises `NoDeviceError` if there are none."""
    count: int = call("find", "a GPU", rt.cudaGetDeviceCount)
    bar_forked_children()
    return count
