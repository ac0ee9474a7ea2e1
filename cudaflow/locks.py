"""Locks that `KeyboardInterrupt` cannot leave held."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING


class Lock:
    """A `threading.Lock`, or with `reentrant` an `RLock`, whose `with` block always releases it.

    Python 3.14 runs signal handlers after a built-in `__enter__` has returned and before the
    block has begun, so an exception from a handler leaks the lock. No handler runs after a step of
    an iterator, or after a Python function returns.
    """

    # `__exit__` is the built-in one: a Python function could be interrupted at its first line.
    __slots__ = ("__exit__", "_acquisitions", "acquire", "release")

    if TYPE_CHECKING:

        def __exit__(self, *exc_info: object) -> None: ...

    def __init__(self, *, reentrant: bool = False) -> None:
        lock = threading.RLock() if reentrant else threading.Lock()
        self.acquire, self.release = lock.acquire, lock.release
        self.__exit__ = lock.__exit__  # type: ignore[method-assign, assignment]
        self._acquisitions = iter(lock.acquire, None)

    def __enter__(self) -> None:
        for _ in self._acquisitions:
            return
