"""Drawing graphs with Graphviz, which the `pictures` extra brings."""

from __future__ import annotations

import html
import importlib.util
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from ..errors import CudaflowError
from ..graph.describe import describe
from ..graph.graph import Graph
from ..graph.pairing import Outline, outline
from ..graph.state import GraphState
from ..graph.tree import Slot
from ..locks import Lock
from ..operations import params
from .races import find_races

MOST_NODES = 400
_MOST_RACES = 50
_LONGEST_TEXT = 48
_FILLS = {
    **{"kernel": "#dbeafe", "copy": "#dcfce7", "fill": "#dcfce7", "call": "#fae8ff"},
    **{"alloc": "#fef9c3", "free": "#fef9c3", "conditional": "#e0e7ff", "child": "#e0e7ff"},
}
_RACE, _CRITICAL, _INK, _FAINT = "#dc2626", "#ea580c", "#334155", "#64748b"
_BODY_NAMES = {"if": ("then", "else"), "while": ("loop",), "child": ("child",)}
_BUILT_IN = {"cudaflow_delay": "delay", "cudaflow_set_condition": "read the flag"}
_graphviz_lock = Lock()


def printable(text: str) -> str:
    """One short line, with what cannot be shown spelled as Python would."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: _LONGEST_TEXT + 1])
    return shown if len(text) <= _LONGEST_TEXT else f"{shown[: _LONGEST_TEXT - 1]}…"


def caption(state: GraphState, slot: Slot) -> tuple[str, str]:
    """What a node does: a name, and a detail."""
    try:
        found = describe(state, slot)
    except CudaflowError:
        return slot.kind, ""
    if isinstance(found, params.KernelParams):
        if built_in := _BUILT_IN.get(found.name.partition("<")[0]):
            return built_in, ""
        grid, block = (
            "×".join(map(str, d)).removesuffix("×1").removesuffix("×1")
            for d in (found.grid, found.block)
        )
        return found.name, f"grid {grid}, block {block}"
    if isinstance(found, params.ConditionalParams):
        return found.kind, ""
    size = f"{found.nbytes:,} bytes" if hasattr(found, "nbytes") else ""
    if isinstance(found, params.CopyParams):
        size += f", {found.direction.replace('_', ' ')}"
    return slot.kind, size


@attrs.frozen
class Picture:
    """All that a drawing needs, so that it can outlive the graph."""

    structure: Outline
    captions: dict[Slot, tuple[str, str]]
    races: Sequence[tuple[Slot, Slot]]
    durations: dict[Slot, float] = attrs.Factory(dict)
    critical: Sequence[Slot] = ()

    def timed(self, durations: dict[Slot, float], critical: Sequence[Slot]) -> Picture:
        return attrs.evolve(self, durations=durations, critical=critical)

    def _label(self, slot: Slot) -> str:
        def text(line: str) -> str:
            # Graphviz expands backslashes even in its HTML labels.
            return html.escape(printable(line)).replace("\\", "\\\\")

        name, detail = self.captions[slot]
        title = slot.label if slot.label and slot.label.strip() else name
        about = " ".join(dict.fromkeys(w for w in (slot.kind, name) if w != title))
        time = f"{self.durations[slot]:.1f} µs" if slot in self.durations else ""
        small = "".join(
            f'<br/><font point-size="9" color="{_FAINT}">{text(line)}</font>'
            for line in (about, detail)
            if line
        )
        return f"<{text(title)}{small}{f'<br/><b>{time}</b>' if time else ''}>"

    def render(self, form: str) -> bytes:
        import pygraphviz

        with _graphviz_lock:
            drawing = pygraphviz.AGraph(directed=True, strict=False, name="cudaflow")
            font = {"fontname": "Helvetica", "fontsize": 11, "fontcolor": _INK}
            drawing.graph_attr.update(
                font, nodesep=0.25, ranksep=0.3, bgcolor="white", newrank=True
            )
            drawing.node_attr.update(font, shape="box", style="rounded,filled", color=_FAINT)
            drawing.edge_attr.update(font, fontsize=9, color=_FAINT, arrowsize=0.6)
            self._populate(drawing)
            return bytes(drawing.draw(format=form, prog="dot"))

    def _populate(self, drawing: Any) -> None:
        ids = {slot: f"n{i}" for i, slot in enumerate(self.captions)}
        racing, steps = set(itertools.chain(*self.races)), set(itertools.pairwise(self.critical))
        bold = {"color": _CRITICAL, "penwidth": 2.5}
        pending = [(self.structure, drawing)]
        for level, area in pending:
            for slot in level.dependencies:
                marks = {"color": _RACE, "penwidth": 2} if slot in racing else {}
                fill = _FILLS.get(slot.kind, "#f1f5f9")
                marks |= bold if slot in self.critical else {}
                area.add_node(ids[slot], label=self._label(slot), fillcolor=fill, **marks)
            for slot, nested in level.inner.items():
                names = _BODY_NAMES.get(slot.form) or (f"case {i}" for i in itertools.count())
                for i, (name, body) in enumerate(zip(names, nested, strict=False)):
                    if body.dependencies:
                        style = {"style": "rounded,dashed", "color": _FAINT, "labeljust": "l"}
                        box = area.add_subgraph(
                            name=f"cluster_{ids[slot]}_{i}", label=name, **style
                        )
                        pending.append((body, box))
        for level, _ in pending:
            for slot, before in level.dependencies.items():
                for source, data in before:
                    marks = dict(bold) if (source, slot) in steps else {}
                    marks |= {"label": f" port {data.from_port}"} if data.from_port else {}
                    drawing.add_edge(ids[source], ids[slot], **marks)
                for body in level.inner.get(slot, ()):
                    for root in (s for s, sources in body.dependencies.items() if not sources):
                        drawing.add_edge(ids[slot], ids[root], style="dotted", arrowhead="none")
        race = {"color": _RACE, "fontcolor": _RACE, "style": "dashed", "dir": "both"}
        for a, b in self.races:
            drawing.add_edge(ids[a], ids[b], xlabel="race", constraint=False, **race)


def sketch(graph: Graph) -> Picture | None:
    """The picture of a graph as it is now, unless it has too many nodes."""
    with graph._locked() as root:
        if sum(len(state.refresh()) for state in root.walk()) > MOST_NODES:
            return None
        captions = {slot: caption(s, slot) for s in root.walk() for slot in s.slots.values()}
        races = [(r.first._slot, r.second._slot) for r in find_races(graph, limit=_MOST_RACES)]
        return Picture(outline(root), captions, races)


def to_svg(picture: Picture | None, path: str | os.PathLike[str] | None) -> str:
    if picture is None:
        raise ValueError(f"A picture has {MOST_NODES} nodes at most; to_dot() has no limit")
    if not importlib.util.find_spec("pygraphviz"):
        raise ModuleNotFoundError("Drawing needs Graphviz: install cudaflow's pictures extra")
    text = picture.render("svg").decode()
    if path is not None:
        Path(path).write_text(text, encoding="utf-8")
    return text


def draw_graph(graph: Graph, path: str | os.PathLike[str] | None) -> str:
    return to_svg(sketch(graph), path)
