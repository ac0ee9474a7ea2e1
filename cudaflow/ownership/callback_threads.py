"""Running host callbacks on ordinary Python threads while CUDA's callback thread waits.

CUDA rejects every call from its callback thread, and PyTorch then aborts the process. Any Python
code can make such a call, by dropping a pinned tensor or triggering the garbage collector. So
CUDA's thread executes no bytecode: it steps an iterator that is composed of built-in functions.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterator

from ..runtime import host_callback
from .callback_errors import CallOrigin, store_callback_error
from .collector import gc_pause

# The cudaHostFn_t. Its user data is the address of an iterator from `create_trigger`.
_host_function = ctypes.CFUNCTYPE(None, ctypes.py_object)(next)
HOST_FUNCTION_ADDRESS = ctypes.cast(_host_function, ctypes.c_void_p).value

_requests: queue.SimpleQueue[CallRequest] = queue.SimpleQueue()
# An item for each thread that is waiting for a request, or is about to.
_idle_threads: list[None] = []


class CallRequest:
    """A function, and the origin of each of its pending calls, oldest first."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function, self._default_origin = function, CallOrigin()
        self.origins: collections.deque[CallOrigin] = collections.deque()
        self.completions: queue.SimpleQueue[None] = queue.SimpleQueue()

    def create_trigger(self) -> Iterator[object]:
        """Return an iterator whose every step submits this request and waits for its completion."""
        submissions = map(_requests.put, itertools.repeat(self))
        return zip(submissions, iter(self.completions.get, True), strict=False)

    def run(self) -> None:
        # Another library's launch of a graph has no origin.
        origin = self.origins.popleft() if self.origins else self._default_origin
        with host_callback():
            try:
                self._function()
            except BaseException as error:
                error.add_note(f"Raised by the host callback {self._function!r}.")
                store_callback_error(error, origin)


def _start_thread() -> None:
    threading.Thread(target=_serve_requests, name="cudaflow-callback", daemon=True).start()
    _idle_threads.append(None)


@functools.cache
def start_callback_threads() -> None:
    """Call it early: Python 3.12 starts no thread once the exit handlers are running."""
    _start_thread()


def _serve_requests() -> None:
    thread = threading.current_thread()
    while True:
        request = _requests.get()
        gc_pause.acquire(thread)
        # CUDA may call several host functions at once, and one must not block another.
        with contextlib.suppress(IndexError, RuntimeError):
            _idle_threads.pop()
            if not _idle_threads:
                _start_thread()
        completions = request.completions
        try:
            request.run()
        finally:
            del request
            _idle_threads.append(None)
            completions.put(None)
            gc_pause.release(thread)
