"""Deciding when a capture, which costs dozens of eager calls, is likely to pay for itself."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import attrs

# With at most this many signatures, each is captured at its second call.
_FEW_SIGNATURES = 8
# Otherwise one is captured after this many calls, unless the calls follow a pattern.
_RECURRENCE_COUNT = 32
_MAX_SIGNATURES = 4096
# After this many captures in a row that were never reused, captures are postponed.
_MAX_UNUSED_CAPTURES = 3
_FIRST_DELAY, _DELAY_FACTOR = 256, 4


@attrs.define(eq=False)
class Signature:
    """The history of the calls with one key."""

    predecessor: int
    entries: list[Any] = attrs.Factory(list)
    call_count: int = 0
    # Whether it has been admitted, after which a change of state is captured at once.
    is_recurring: bool = False
    is_warm: bool = True
    unused_capture_count: int = 0
    delay: int = _FIRST_DELAY
    postponed_count: int = 0
    last_cause: str = "its Python state changes between calls"

    def note_reuse(self) -> None:
        self.unused_capture_count = 0

    def take_attempt(self) -> bool:
        """Return whether to capture now, given how earlier captures have fared."""
        if self.unused_capture_count >= _MAX_UNUSED_CAPTURES:
            self.postponed_count += 1
            if self.postponed_count < self.delay:
                return False
            self.postponed_count, self.delay = 0, self.delay * _DELAY_FACTOR
        self.unused_capture_count += 1
        return True


class SignatureTable:
    def __init__(self) -> None:
        self._signatures: collections.OrderedDict[Hashable, Signature] = collections.OrderedDict()
        self._previous = self._pattern_length = self._new_count = 0

    @property
    def is_churning(self) -> bool:
        """Whether so many signatures have been rejected in a row that no loop explains it."""
        return self._new_count > 4 * _RECURRENCE_COUNT

    def look_up(self, key: Hashable) -> Signature:
        """Count a call, and return its signature."""
        if (signature := self._signatures.get(key)) is None:
            signature = self._signatures[key] = Signature(self._previous)
            self._pattern_length = 0
            if len(self._signatures) > _MAX_SIGNATURES:
                self._signatures.popitem(last=False)
        else:
            self._signatures.move_to_end(key)
            is_repeat = self._previous in (signature.predecessor, id(signature))
            self._pattern_length = self._pattern_length + 1 if is_repeat else 0
        self._new_count = 0 if signature.is_recurring else self._new_count + 1
        signature.predecessor, self._previous = self._previous, id(signature)
        signature.call_count += 1
        return signature

    def admit(self, signature: Signature, is_full: bool) -> bool:
        is_likely = len(self._signatures) <= _FEW_SIGNATURES or self._pattern_length > 0
        required_count = 2 if is_likely and not is_full else _RECURRENCE_COUNT
        signature.is_recurring |= signature.call_count >= required_count
        return signature.is_recurring
