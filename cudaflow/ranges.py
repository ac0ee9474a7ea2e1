"""Finding things by address."""

from __future__ import annotations

import bisect


class RangeIndex[T]:
    """Items by address range. A search costs about what it finds."""

    def __init__(self) -> None:
        # Sorted, for each power of two of the length: only a near neighbour can then reach in.
        self._levels: dict[int, list[tuple[int, int]]] = {}
        self._items: dict[tuple[int, int], dict[T, None]] = {}

    def add(self, start: int, end: int, item: T) -> None:
        if (start, end) not in self._items:
            self._items[start, end] = {}
            bisect.insort(self._levels.setdefault((end - start).bit_length(), []), (start, end))
        self._items[start, end][item] = None

    def discard(self, start: int, end: int, item: T) -> None:
        if (items := self._items.get((start, end))) is not None:
            items.pop(item, None)
            if not items:
                del self._items[start, end]
                level = self._levels[(end - start).bit_length()]
                del level[bisect.bisect_left(level, (start, end))]

    def overlapping(self, start: int, end: int) -> dict[T, None]:
        found: dict[T, None] = {}
        for bits, level in list(self._levels.items()):
            first = bisect.bisect_left(level, (start - (1 << bits),))
            for extent in level[first : bisect.bisect_left(level, (end,))]:
                if extent[1] > start:
                    found |= self._items.get(extent, {})
        return found

    def find_next_start(self, address: int, default: int) -> int:
        """Return the lowest start of a range that is above `address`, or else `default`."""
        starts = [
            level[index][0]
            for level in list(self._levels.values())
            if (index := bisect.bisect_left(level, (address + 1,))) < len(level)
        ]
        return min(starts, default=default)
