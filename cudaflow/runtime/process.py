"""Where CUDA must not be called: in a host callback, and in a forked child."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from threading import get_ident

from ..errors import FORK_ADVICE, NoDeviceError, NotPermittedError

_EVERY_THREAD = -1

# The threads that may not call CUDA. Hot paths test it for emptiness before they ask any further.
barred: set[int] = set()


def is_allowed() -> bool:
    """Whether this thread may call CUDA."""
    return not barred or not (_EVERY_THREAD in barred or get_ident() in barred)


def check_allowed(*, in_callback: bool = False) -> None:
    """Raise in a forked child, and in a host callback unless `in_callback` allows that."""
    if _EVERY_THREAD in barred:
        raise NoDeviceError(f"This process was forked after cudaflow used the GPU. {FORK_ADVICE}")
    if not in_callback and get_ident() in barred:
        raise NotPermittedError(
            "A host callback must not call CUDA. It may use np.asarray() on pinned memory, and "
            "close resources; hand anything else to another thread."
        )


@contextlib.contextmanager
def host_callback() -> Iterator[None]:
    """Bar this thread while it runs a host callback."""
    barred.add(get_ident())
    try:
        yield
    finally:
        barred.discard(get_ident())


def bar_forked_children() -> None:
    """Call once CUDA has started: a child forked before that can start its own."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: barred.add(_EVERY_THREAD))
