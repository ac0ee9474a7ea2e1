"""Finding the nodes whose memory accesses conflict."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ..operations.footprint import Span
from ..ranges import RangeIndex
from .order import Flat


class History:
    """Who last touched each byte. Nodes come in an order in which they could run."""

    def __init__(self) -> None:
        # The address space in pieces, each with its last writer and the readers since.
        self._starts: list[float] = [-float("inf")]
        self._writers: list[int | None] = [None]
        self._readers: list[_Readers] = [None]

    def _split(self, at: int) -> int:
        i = bisect.bisect_left(self._starts, at)
        if i == len(self._starts) or self._starts[i] != at:
            self._starts.insert(i, at)
            self._writers.insert(i, self._writers[i - 1])
            self._readers.insert(i, self._readers[i - 1])
        return i

    def add(self, node: int, spans: Iterable[Span]) -> set[int]:
        """The latest earlier nodes that `node` conflicts with. All others come before those."""
        starts, writers, readers = self._starts, self._writers, self._readers
        found: set[int] = set()
        for span in spans:
            first, last = self._split(span.start), self._split(span.end)
            for i in range(first, last):
                link = readers[i]
                if (writer := writers[i]) is not None:
                    found.add(writer)
                if not span.writes:
                    readers[i] = node, link
                    continue
                while link is not None:
                    found.add(link[0])
                    link = link[1]
            if span.writes:
                del starts[first + 1 : last], writers[first + 1 : last], readers[first + 1 : last]
                writers[first], readers[first] = node, None
        return found - {node}


def conflicts(accesses: Iterable[Sequence[Span]]) -> list[set[int]]:
    history = History()
    return [history.add(node, spans) for node, spans in enumerate(accesses)]


# A linked list, so that the two halves of a piece share it.
_Readers = tuple[int, "_Readers"] | None


def find_racing_pairs(
    flat: Flat, spans: Sequence[Sequence[Span]], limit: int | None = None
) -> Iterator[tuple[int, int]]:
    """Yield the indices of unordered nodes with conflicting `spans`.

    If there are more than `limit` pairs, it may omit some of the excess.
    """
    latest = conflicts(spans)
    pairs = ((first, second) for second, found in enumerate(latest) for first in found)
    # Any race is on bytes where two consecutive accesses race, so only those need every pair.
    contested = RangeIndex[tuple[int, int]]()
    is_clean = True
    for first, second in itertools.islice(
        flat.unordered(pairs), None if limit is None else limit + 1
    ):
        for a, b in itertools.product(spans[first], spans[second]):
            if a.conflicts(b):
                extent, is_clean = (max(a.start, b.start), min(a.end, b.end)), False
                contested.add(*extent, extent)
    users: dict[tuple[tuple[int, int], bool], int] = {}
    for second, ancestors in enumerate(() if is_clean else flat.ancestors()):
        rivals = 0
        for span in spans[second]:
            for extent in contested.overlapping(span.start, span.end):
                rivals |= users.get((extent, True), 0)
                rivals |= users.get((extent, False), 0) if span.writes else 0
                users[extent, span.writes] = users.get((extent, span.writes), 0) | 1 << second
        rivals &= rivals and ~(ancestors | 1 << second)
        while rivals:
            rivals ^= 1 << (first := rivals.bit_length() - 1)
            if any(a.conflicts(b) for a in spans[first] for b in spans[second]):
                yield first, second
