"""Delivering a host callback's exception to the stream, thread or task that queued it."""

from __future__ import annotations

import collections
import contextlib
import logging
import sys
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import attrs

from .timeline import Timeline

if TYPE_CHECKING:
    from asyncio import Task

_log = logging.getLogger("cudaflow")


def _get_thread_or_task() -> threading.Thread | Task[Any]:
    asyncio = sys.modules.get("asyncio")
    task = asyncio and asyncio._get_running_loop() and asyncio.current_task()
    return task or threading.current_thread()


@attrs.frozen
class CallOrigin:
    """The thread or task that queued a callback, and the stream, if that is known."""

    timeline: Timeline | None = None
    generation: int = attrs.Factory(
        lambda self: self.timeline.generation if self.timeline else 0, takes_self=True
    )
    submitter: threading.Thread | Task[Any] = attrs.Factory(_get_thread_or_task)

    def is_stream_alive(self) -> bool:
        return self.timeline is not None and self.timeline.generation == self.generation

    def is_submitter_alive(self) -> bool:
        submitter = self.submitter
        is_thread = isinstance(submitter, threading.Thread)
        return submitter.is_alive() if is_thread else not submitter.done()  # type: ignore[union-attr]


_errors: collections.deque[tuple[BaseException, CallOrigin]] = collections.deque()


def store_callback_error(error: BaseException, origin: CallOrigin) -> None:
    _errors.append((error, origin))


def raise_failures(timelines: Collection[object]) -> None:
    """After a wait on `timelines`: raise the oldest callback exception that concerns it."""
    if not _errors:
        return
    errors = []
    for error, origin in _errors.copy():
        is_on_stream = origin.is_stream_alive() and origin.timeline in timelines
        with contextlib.suppress(ValueError):  # Another waiter took it.
            if is_on_stream or origin.submitter is _get_thread_or_task():
                _errors.remove((error, origin))
                errors.append(error)
            elif not (origin.is_stream_alive() or origin.is_submitter_alive()):
                _errors.remove((error, origin))
                _log_error(error)
    if len(errors) > 1:
        errors[0].add_note(
            f"{len(errors) - 1} later callbacks failed too, last with {errors[-1]!r}."
        )
    if errors:
        raise errors[0]


def log_callback_errors() -> None:
    """At exit: log the exceptions that no wait has raised."""
    while _errors:
        _log_error(_errors.popleft()[0])


def _log_error(error: BaseException) -> None:
    _log.error("A host callback raised an exception that was never retrieved", exc_info=error)
