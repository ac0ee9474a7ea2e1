"""Which stream each operator runs on, what it waits for, and when its memory may be used again.

An operator's hidden temporaries and cuBLAS's workspace belong to its stream, so the operators of
one stream form a chain. Everything else follows from the bytes that each one reads and writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs

from ..graph.conflicts import History
from ..graph.order import essential
from ..operations.footprint import Span

# Dead blocks are kept up to this size, since using one again orders its new user after its old.
_SPARE_BYTES = 24 << 20


class Step(NamedTuple):
    number: int
    stream: int
    after: list[int]


@attrs.define(eq=False)
class RetainedBlock:
    """A block that is kept from its allocator. `stream` is None if no operator's stream has it."""

    block: object
    nbytes: int
    stream: int | None
    users: int = 0


class Schedule:
    def __init__(self, streams: int, is_dead: Callable[[object], bool]) -> None:
        self._max_streams, self._is_dead = streams, is_dead
        self._history = History()
        # For each step, the set of it and its ancestors.
        self._through: list[int] = []
        self._tails: list[int] = []
        self._barrier: list[int] = []
        self._live: dict[int, RetainedBlock] = {}
        self._dead: list[RetainedBlock] = []
        self._unswept = 0

    @property
    def leaves(self) -> list[int]:
        """The steps that nothing comes after."""
        return essential([*self._tails, *self._barrier], self._through.__getitem__)[0]

    def retain(self, key: int, block: object, nbytes: int, stream: int | None) -> None:
        """Keep a block of `stream`'s until nothing there can overtake its users."""
        if key not in self._live:
            self._live[key] = RetainedBlock(block, nbytes, stream)

    def add_step(self, spans: Iterable[Span]) -> Step:
        """The next operator's step."""
        number, through = len(self._through), self._through.__getitem__
        after, ancestors = essential([*self._history.add(number, spans), *self._barrier], through)
        tails = self._tails
        if finished := [tail for tail in tails if ancestors >> tail & 1]:
            # The longest chain keeps its stream, since each stream has its own segments of memory.
            stream = tails.index(max(finished, key=lambda tail: (through(tail).bit_count(), tail)))
        elif len(tails) < self._max_streams:
            stream = len(tails)
            tails.append(number)
        else:
            stream = tails.index(min(tails))
            after, ancestors = essential([*after, tails[stream]], through)
        if forced := self._release(stream, ancestors):
            after, ancestors = essential([*after, *forced], through)
        tails[stream] = number
        self._through.append(ancestors | 1 << number)
        return Step(number, stream, after)

    def finish(self, step: Step, written: Iterable[Span], keys: Iterable[int]) -> None:
        """Note what the operator has returned, and all the blocks that it used."""
        self._history.add(step.number, written)
        for key in keys:
            if key in self._live:
                self._live[key].users |= 1 << step.number

    def barrier(self) -> int:
        """A step that comes after all others so far, and before all later ones."""
        number = len(self._through)
        self._through.append((2 << number) - 1)
        self._barrier = [number]
        return number

    def _release(self, stream: int, ancestors: int) -> list[int]:
        """Give dead blocks back, and return the steps that the next one must then wait for."""
        self._unswept += 1
        if self._unswept * 64 >= len(self._live):
            self._unswept = 0
            for key in [key for key, held in self._live.items() if self._is_dead(held.block)]:
                self._dead.append(self._live.pop(key))
        kept = [held for held in self._dead if held.stream != stream or held.users & ~ancestors]
        excess, forced, self._dead = sum(held.nbytes for held in kept) - _SPARE_BYTES, 0, []
        for held in kept:
            # A block of no stream's has only users that `add_step` sees, and orders by address.
            if excess > 0 and held.stream in (stream, None):
                excess -= held.nbytes
                forced |= 0 if held.stream is None else held.users & ~ancestors
            else:
                self._dead.append(held)
        return [number for number in range(forced.bit_length()) if forced >> number & 1]
