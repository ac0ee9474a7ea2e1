"""Why a call runs eagerly."""

from __future__ import annotations

import contextlib
import os
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_LIBRARY_PATHS = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parent.parent}{os.sep}",
    "<",
)


class EagerFallbackWarning(UserWarning):
    """A graphed function runs eagerly. The message names the variable or line that is the cause."""


class NotReplayable(BaseException):
    """Ends a capture before anything happens that cannot be undone.

    It passes through the function's own code, whose `except Exception` must not catch it.
    """


class RetryCapture(NotReplayable):
    """The capture has learned something that it must know from the start."""


class UsesCompiledCode(RetryCapture):
    """Compiled code reads its state in C++, so the read set must come from an eager pass."""


class NeedsWarmUp(NotReplayable):
    """The call initializes something, so a capture may succeed after an eager call."""


class Unpaddable(NotReplayable):
    """Padding would change the function's results or effects."""


def call_monitored[R](function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
    """Call the user's code from cudaflow's, which the monitor ignores with all that it calls."""
    return function(*args, **kwargs)


def warn_of_fallback(message: str) -> None:
    warnings.warn(message, EagerFallbackWarning, skip_file_prefixes=_LIBRARY_PATHS)


def _is_user_code(filename: str) -> bool:
    is_standard = filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
    return not (is_standard or filename.startswith(_LIBRARY_PATHS))


def is_application_code(filename: str) -> bool:
    return "-packages" not in filename and _is_user_code(filename)


def _format_user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Describe the first of `frames`, innermost first, that is outside PyTorch and cudaflow."""
    with contextlib.suppress(StopIteration):
        frame, line = next(item for item in frames if _is_user_code(item[0].f_code.co_filename))
        source = traceback.FrameSummary(frame.f_code.co_filename, line, "").line
        return f"{frame.f_code.co_filename}:{line}" + (f" (`{source}`)" if source else "")
    return "the function"


def describe_failure(error: BaseException) -> str:
    """Name the user's line at which `error` ended a capture, and the reason."""
    location = _format_user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    reason = str(error).partition("\n")[0]
    if not isinstance(error, NotReplayable):
        return f"{location} cannot be captured ({type(error).__name__}: {reason})"
    return f"{location} {reason}"
