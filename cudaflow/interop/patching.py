"""Temporary attributes on a framework's classes, for where it offers no hook."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator

from ..locks import Lock

_lock = Lock(reentrant=True)
_use_counts: collections.Counter[tuple[type, str]] = collections.Counter()
_originals: dict[tuple[type, str], object] = {}


@contextlib.contextmanager
def patch_class(cls: type, name: str, value: object) -> Iterator[None]:
    """Set the attribute `name` of `cls` to `value` for as long as any thread is in such a block."""
    key = cls, name
    with _lock:
        if not _use_counts[key]:
            _originals[key] = vars(cls).get(name)
            setattr(cls, name, value)
        _use_counts[key] += 1
    try:
        yield
    finally:
        with _lock:
            _use_counts[key] -= 1
            if not _use_counts[key]:
                if (original := _originals.pop(key)) is None:
                    delattr(cls, name)
                else:
                    setattr(cls, name, original)
