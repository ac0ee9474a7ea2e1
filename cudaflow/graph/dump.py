"""CUDA's DOT dump of a graph, which says things about nodes that no query does."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from ..runtime import call, rt
from .tree import Tree

CONDITIONAL = re.compile(r"Conditional Type\s*\|\s*(IF|WHILE|SWITCH)")
_NODE = re.compile(r'^"graph_\d+_node_\d+"\[(.*?)"\];$', re.MULTILINE | re.DOTALL)
_HANDLE = re.compile(r"node handle[^\n]*?0x([0-9A-Fa-f]+)")


def dot(graph: Any, flags: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.dot")
        call("draw", "a graph", rt.cudaGraphDebugDotPrint, graph, os.fsencode(path), flags)
        return path.read_text(errors="replace")


def dumped(tree: Tree, handle: int) -> str:
    """What the verbose dump says of a node, which may be nothing."""
    if handle not in tree.dump:
        verbose = int(rt.cudaGraphDebugDotFlags.cudaGraphDebugDotFlagsVerbose)
        for text in _NODE.findall(dot(tree.handle, verbose)):
            if found := _HANDLE.search(text):
                tree.dump[int(found[1], 16)] = text.replace("\\", "")
    return tree.dump.get(handle, "")
