"""Deferring Ctrl-C, so that it cannot leave a capture or a fork half begun or half ended.

Python can raise `KeyboardInterrupt` even at the first line of an `__exit__`, so `try` statements
cannot guarantee cleanup. While a protected block is open on the main thread, a wrapper around the
SIGINT handler postpones the handler's exception until control has left cudaflow's code.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # The `signal` wrappers take 5 µs a call.
import _thread
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, TracebackType
from typing import Any

# After this long, the deferred exception is raised anyway: cudaflow's code may be blocked.
_MAX_DEFERRAL_SECONDS = 1.0

_open_blocks: set[object] = set()
_interruptible_code: set[CodeType] = set()
# Each step makes SIGINT pending again. After a call, Python would handle it at once.
resend_signal = iter(_thread.interrupt_main, True)


def interruptible[F: Callable[..., Any]](function: F) -> F:
    """Mark a function that may run for long, and that is safe to interrupt."""
    _interruptible_code.add(function.__code__)
    return function


def _is_protected(frame: FrameType | None) -> bool:
    """Return whether the outermost marked frame, or failing that any frame, is protected."""
    is_marked = is_protected = False
    while frame is not None:
        package = frame.f_globals.get("__package__") or ""
        if frame.f_code in _interruptible_code or package.startswith("cudaflow.torch"):
            is_marked, is_protected = True, False
        elif frame.f_globals is globals() or (not is_marked and package.startswith("cudaflow")):
            is_protected = True
        frame = frame.f_back
    return is_protected


class _DeferringHandler:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler
        self._error: BaseException | None = None
        self._deadline = 0.0

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        if self._error is None:
            try:
                self.handler(signal_number, frame)
                return
            except BaseException as error:
                self._error, self._deadline = error, time.monotonic() + _MAX_DEFERRAL_SECONDS
        if _open_blocks and _is_protected(frame) and time.monotonic() < self._deadline:
            for _ in resend_signal:
                return
        _restore_handler()
        try:
            raise self._error
        finally:
            self._error = None


def _restore_handler() -> None:
    current = _signal.getsignal(_signal.SIGINT)
    if not _open_blocks and isinstance(current, _DeferringHandler):
        _signal.signal(_signal.SIGINT, current.handler)


class ProtectedBlock[T]:
    """A context manager that Ctrl-C interrupts only between cudaflow's calls, or in a wait."""

    def _begin(self) -> T:
        raise NotImplementedError

    def _end(self, error: BaseException | None) -> None:
        raise NotImplementedError

    def __enter__(self) -> T:
        try:
            if threading.current_thread() is threading.main_thread():
                _open_blocks.add(self)
                handler = _signal.getsignal(_signal.SIGINT)
                if callable(handler) and not isinstance(handler, _DeferringHandler):
                    _signal.signal(_signal.SIGINT, _DeferringHandler(handler))
            return self._begin()
        except BaseException:
            self._unprotect()
            raise

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._end(error)
        finally:
            self._unprotect()

    def _unprotect(self) -> None:
        _open_blocks.discard(self)
        if threading.current_thread() is threading.main_thread():
            _restore_handler()


class _GeneratorBlock[T](ProtectedBlock[T]):
    def __init__(self, manager: contextlib.AbstractContextManager[T]) -> None:
        self._manager = manager

    def _begin(self) -> T:
        return self._manager.__enter__()

    def _end(self, error: BaseException | None) -> None:
        self._manager.__exit__(error and type(error), error, error and error.__traceback__)  # type: ignore[arg-type]


def protected_block[**P, T](
    generator: Callable[P, Iterator[T]],
) -> Callable[P, contextlib.AbstractContextManager[T]]:
    """Like `contextlib.contextmanager`, for a `ProtectedBlock`. It cannot suppress exceptions."""
    create_manager = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def create_block(*args: P.args, **kwargs: P.kwargs) -> ProtectedBlock[T]:
        return _GeneratorBlock(create_manager(*args, **kwargs))

    return create_block
