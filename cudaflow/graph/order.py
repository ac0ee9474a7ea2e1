"""Which nodes of a graph come before which, nested ones included."""

from __future__ import annotations

import bisect
import collections
import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

from .pairing import Outline
from .tree import Slot

# Sets of nodes are the bits of an integer, so their cost grows with the square of the count.
MOST_NODES = 250_000


def check_size(count: int) -> None:
    if count > MOST_NODES:
        raise ValueError(f"Cannot analyse {count:,} nodes: the limit is {MOST_NODES:,}")


def in_order(level: Outline) -> list[Slot]:
    """The nodes of one graph, each after its dependencies and otherwise as they were created."""
    slots = list(level.dependencies)
    index = {slot: i for i, slot in enumerate(slots)}
    links = [
        (index[a], i) for i, before in enumerate(level.dependencies.values()) for a, _ in before
    ]
    if all(a < b for a, b in links):
        return slots
    waiting, after = collections.Counter(b for _, b in links), collections.defaultdict(list)
    for a, b in links:
        after[a].append(b)
    ready, result = [i for i in range(len(slots)) if not waiting[i]], []
    while ready:
        result.append(slots[done := heapq.heappop(ready)])
        for other in after[done]:
            waiting[other] -= 1
            if not waiting[other]:
                heapq.heappush(ready, other)
    if len(result) < len(slots):
        raise ValueError("The graph has a cycle")
    return result


def descend[*Ts](visit: Callable[[*Ts], Iterator[tuple[*Ts]]], *args: *Ts) -> None:
    """Recursion that cannot overflow the stack: `visit` yields the arguments of its own calls."""
    pending = [visit(*args)]
    while pending:
        if (nested := next(pending[-1], None)) is None:
            pending.pop()
        else:
            pending.append(visit(*nested))


class Flat:
    """All nodes in one list, each after those that have finished when it starts.

    A node with graphs inside is followed by their nodes and by joins, which are None. Its bodies
    are chained, since no two run at once.
    """

    def __init__(self, root: Outline) -> None:
        self.slots: list[Slot | None] = []
        self.before: list[list[int]] = []
        descend(self._level, root, list[int]())
        check_size(len(self.slots))

    def _append(self, slot: Slot | None, before: list[int]) -> int:
        self.slots.append(slot)
        self.before.append(before)
        return len(self.slots) - 1

    def _level(self, level: Outline, entry: list[int]) -> Iterator[tuple[Outline, list[int]]]:
        ends: dict[Slot, int] = {}
        for slot in in_order(level):
            before: list[int] = []
            for source, data in level.dependencies[slot]:
                only_started = data.from_port and data.type == "default"
                before += self.before[ends[source]] if only_started else [ends[source]]
            ends[slot] = self._append(slot, before or entry)
            for nested in level.inner.get(slot, ()):
                yield nested, [ends[slot]]
                ends[slot] = len(self.slots) - 1
        if entry:
            self._append(None, [*entry, *ends.values()])

    def ancestors(self) -> Iterator[int]:
        """For each node in turn, the set of those before it."""
        sets = Ancestry(self.before)
        for node, before in enumerate(self.before):
            found = 0
            for other in before:
                found = found | sets.through(other) if found else sets.through(other)
            sets.settle(node, found)
            yield found

    def unordered(self, pairs: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """The pairs whose first node is not sure to finish before the second starts."""
        asked = collections.defaultdict(list)
        for first, second in pairs:
            if first not in self.before[second][:4]:
                asked[second].append(first)
        for second, found in zip(range(max(asked, default=-1) + 1), self.ancestors(), strict=False):
            yield from ((first, second) for first in asked[second] if not found >> first & 1)


class Reachability:
    """Answers whether two nodes are ordered in logarithmic time, after one pass over the graph.

    The nodes are numbered in depth-first postorder along their dependencies. The ancestors of a
    node then form a few intervals of numbers, where bit sets would take quadratic memory.
    """

    def __init__(self, root: Outline) -> None:
        self._flat = flat = Flat(root)
        self._indices = {slot: index for index, slot in enumerate(flat.slots) if slot}
        self._numbers: dict[int, int] = {}
        self._intervals: dict[int, list[tuple[int, int]]] = {}
        for index in reversed(range(len(flat.slots))):
            if index not in self._numbers:
                descend(self._visit, index)

    def _visit(self, index: int) -> Iterator[tuple[int]]:
        dependencies = self._flat.before[index]
        yield from ((other,) for other in dependencies if other not in self._numbers)
        number = self._numbers[index] = len(self._numbers)
        inherited = itertools.chain.from_iterable(map(self._intervals.__getitem__, dependencies))
        merged: list[tuple[int, int]] = []
        for interval in sorted((*inherited, (number, number + 1))):
            if not merged or merged[-1][1] < interval[0]:
                merged.append(interval)
            elif merged[-1][1] < interval[1]:
                merged[-1] = merged[-1][0], interval[1]
        self._intervals[index] = merged

    def is_ancestor(self, ancestor: Slot, slot: Slot) -> bool:
        """Whether `ancestor` is `slot`, or completes before `slot` starts."""
        number = self._numbers[self._indices[ancestor]]
        intervals = self._intervals[self._indices[slot]]
        position = bisect.bisect_left(intervals, (number + 1,))
        return position > 0 and number < intervals[position - 1][1]

    def is_ordered(self, first: Slot, second: Slot) -> bool:
        return self.is_ancestor(first, second) or self.is_ancestor(second, first)

    def find_concurrent_node(self, slot: Slot) -> Slot | None:
        """Return a node that is unordered with `slot`, other than an empty or child node."""
        return self._concurrent_nodes.get(slot)

    @functools.cached_property
    def _concurrent_nodes(self) -> dict[Slot, Slot]:
        slots, concurrent_nodes = self._flat.slots, dict[Slot, Slot]()
        # Bit sets of the earlier nodes: those that do work, and those with no entry yet.
        working = unmatched = 0
        for index, ancestors in enumerate(self._flat.ancestors()):
            if (slot := slots[index]) is None:
                continue
            if unordered := working & ~ancestors:
                concurrent_nodes[slot] = cast(Slot, slots[unordered.bit_length() - 1])
            else:
                unmatched |= 1 << index
            if slot.form not in ("empty", "child"):
                working |= 1 << index
                matched = unmatched & ~(ancestors | 1 << index)
                unmatched ^= matched
                while matched:
                    matched ^= 1 << (other := matched.bit_length() - 1)
                    concurrent_nodes[cast(Slot, slots[other])] = slot
        return concurrent_nodes


def essential(candidates: Iterable[int], through: Callable[[int], int]) -> tuple[list[int], int]:
    """The candidates that no other one comes after, and the set of all with their ancestors."""
    needed, ancestors = [], 0
    for other in sorted(candidates, reverse=True):
        if not ancestors >> other & 1:
            ancestors = ancestors | through(other) if ancestors else through(other)
            needed.append(other)
    return needed[::-1], ancestors


class Ancestry:
    """The ancestors of each node, kept only while a later node's `candidates` name it."""

    def __init__(self, candidates: Sequence[Iterable[int]]) -> None:
        self._candidates = candidates
        self._last_use = {other: node for node, others in enumerate(candidates) for other in others}
        self._above: dict[int, int] = {}
        self._including: dict[int, int] = {}

    def through(self, node: int) -> int:
        """A node and its ancestors."""
        if node in self._above:
            self._including[node] = self._above.pop(node) | 1 << node
        return self._including[node]

    def settle(self, node: int, ancestors: int) -> None:
        if node in self._last_use:
            self._above[node] = ancestors
        for other in self._candidates[node]:
            if self._last_use[other] == node:
                self._above.pop(other, None)
                self._including.pop(other, None)
