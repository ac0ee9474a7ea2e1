"""Timing each node of a graph."""

from __future__ import annotations

import heapq
import html
import json
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

import attrs

from ..graph.drawable import Drawable
from ..graph.edges import PLAIN
from ..graph.graph import Graph
from ..graph.nodes import Node
from ..graph.order import check_size, in_order
from ..graph.pairing import Outline, outline
from ..graph.state import Dependencies
from ..graph.structure import state_of
from ..graph.tree import Slot
from ..operations.builtin import stamp_launch
from ..ownership import check_may_wait
from ..resources.memory import DeviceMemory
from ..resources.resource import StreamLike, lane_of
from ..stream.stream import Stream
from ..values import integer
from .copying import check_copyable, copy_graph
from .pictures import Picture, caption, printable, sketch, to_svg

_ROWS = 30


@attrs.frozen
class NodeTime:
    """A node starts when its last dependency has ended. `name` is its label, or what it does."""

    node: Node
    name: str
    start_us: float
    duration_us: float
    critical: bool

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


@attrs.frozen(repr=False)
class Profile(Drawable):
    """The time of each node, in the order of their starts. `str()` gives the slowest as a table."""

    total_us: float
    nodes: tuple[NodeTime, ...]
    critical_path: tuple[NodeTime, ...]
    _picture: Picture | None = attrs.field(eq=False)

    def __getitem__(self, key: str | Node) -> NodeTime:
        """The time of a node, or of the one with a label."""
        node = self.nodes[0].node.graph[key] if isinstance(key, str) and self.nodes else key
        for entry in self.nodes:
            if entry.node is node:
                return entry
        raise KeyError(f"{key!r} was not timed")

    def to_chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """JSON for Perfetto or chrome://tracing, which is also written to `path` if given."""
        events, busy, free = [], list[tuple[float, int]](), list[int]()
        for entry in self.nodes:
            while busy and busy[0][0] <= entry.start_us + 1e-6:
                heapq.heappush(free, heapq.heappop(busy)[1])
            row = heapq.heappop(free) if free else len(busy) + 1
            heapq.heappush(busy, (entry.end_us, row))
            events.append(
                {
                    **{"name": entry.name, "cat": entry.node.kind, "ph": "X", "pid": 1, "tid": row},
                    **{"ts": round(entry.start_us, 3), "dur": round(entry.duration_us, 3)},
                    "args": {"critical": entry.critical},
                }
            )
        text = json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
        if path is not None:
            Path(path).write_text(text)
        return text

    def _rows(self) -> Iterator[tuple[str, ...]]:
        yield "µs", "start", "critical", "kind", "node"
        for entry in heapq.nlargest(_ROWS, self.nodes, key=lambda entry: entry.duration_us):
            times = f"{entry.duration_us:.1f}", f"{entry.start_us:.1f}"
            yield *times, "*" * entry.critical, entry.node.kind, printable(entry.name)

    def _headline(self) -> str:
        slowest = f"; the slowest {_ROWS}:" * (len(self.nodes) > _ROWS)
        counts = f"{len(self.nodes)} nodes, {len(self.critical_path)} on the critical path"
        return f"{self.total_us:.1f} µs, {counts}{slowest}"

    def __repr__(self) -> str:
        lines = ("{:>10} {:>10} {:^8} {:11} {}".format(*row) for row in self._rows())
        return "\n".join((self._headline(), *lines))

    def _repr_html_(self) -> str:
        cells = ("".join(f"<td>{html.escape(c)}</td>" for c in row) for row in self._rows())
        table = f"<table><tr>{'</tr><tr>'.join(cells)}</tr></table>"
        svg = self._repr_svg_() or "<svg"
        return f"<p>{self._headline()}</p>{table}{svg[svg.index('<svg') :].removesuffix('<svg')}"

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        """The graph with its times and critical path, also written to `path` if that is given."""
        return to_svg(self._picture, path)


def profile(graph: Graph, stream: StreamLike | None = None, *, runs: int = 1) -> Profile:
    """Run `graph` `runs` times, with its effects, and give the median time of each node.

    A child or a conditional is timed as a whole. Each time includes a timestamp's, about 1 µs.
    """
    runs, device = integer(runs, "runs", 1, 1_000_000), state_of(graph).tree.device
    check_size(len(state_of(graph).slots))
    check_may_wait("profile", graph)
    queue = Stream(device=device) if stream is None else Stream._alias(lane_of(stream))
    with graph._locked() as state:
        level = outline(state)
        check_copyable(state, "profile")
        slots, picture = in_order(level), sketch(graph)
        nodes = {slot: graph._node(slot) for slot in slots}
        names = {slot: slot.label or caption(state, slot)[0] for slot in slots}
        copy = copy_graph(graph, level, level)
    with copy:
        durations = _measure(copy, level, slots, queue, runs)

    ends: dict[Slot, float] = {}
    latest: dict[Slot, Slot | None] = {}
    for slot in slots:
        sources = (source for source, _ in level.dependencies[slot])
        latest[slot] = last = max(sources, key=ends.__getitem__, default=None)
        ends[slot] = (ends[last] if last else 0) + durations[slot]
    path, last = [], max(reversed(slots), key=ends.__getitem__, default=None)
    while last is not None:
        path.append(last)
        last = latest[last]
    critical = set(path)
    times = {
        slot: NodeTime(
            nodes[slot],
            names[slot],
            ends[before] if before else 0,
            durations[slot],
            slot in critical,
        )
        for slot, before in latest.items()
    }
    return Profile(
        max(ends.values(), default=0),
        tuple(sorted(times.values(), key=lambda entry: entry.start_us)),
        tuple(times[slot] for slot in reversed(path)),
        picture and picture.timed(durations, path[::-1]),
    )


def _measure(
    copy: Graph, level: Outline, slots: list[Slot], stream: Stream, runs: int
) -> dict[Slot, float]:
    """Put a timestamp after each node of `copy`, which the node's dependents then wait for too."""
    state, twins, device = copy._open(), copy._originals, copy._device
    clock = DeviceMemory(len(slots) + 1, "u8", device)

    def stamp(index: int, after: Dependencies) -> Slot:
        return state.add(stamp_launch(clock[index : index + 1]._open(), device), after, None)

    origin, marks = stamp(len(slots), {}), dict[Slot, Slot]()
    for index, slot in enumerate(slots):
        for mark in [marks[source] for source, _ in level.dependencies[slot]] or [origin]:
            state.link(mark, twins[slot], PLAIN)
        marks[slot] = stamp(index, {twins[slot]: PLAIN})
    samples: dict[Slot, list[float]] = {slot: [] for slot in slots}
    with copy.instantiate(auto_free=state.has_memory_nodes, upload=stream) as step:
        for _ in range(runs):
            # Time for the host to hand over the whole graph, so that the GPU never waits for it.
            stream.delay(min(2e-4 + 1e-5 * len(slots), 0.05))
            step.launch(stream)
            stream.synchronize()
            *stamps, start = clock.to_numpy().tolist()
            ends = dict(zip(slots, stamps, strict=True))
            for slot, end in ends.items():
                began = max((ends[source] for source, _ in level.dependencies[slot]), default=start)
                samples[slot].append((end - began) / 1000)
    return {slot: statistics.median(found) for slot, found in samples.items()}
