"""The native objects that exist, and what holds each."""

from __future__ import annotations

import collections
import contextlib
import gc
import types
from collections.abc import Iterator

import attrs

from .graph.instance import Instance
from .graph.tree import Tree
from .kernels.function import Function
from .operations import builtin
from .operations.kernel import BoundKernel
from .ownership import Lane, Native, Tether, Timeline
from .ownership.native import Claim
from .resources.blocks import Block
from .resources.event import Marker
from .resources.exports import Export, NumPyView
from .resources.resource import Resource
from .runtime import Harmless

_KINDS = {
    Lane: "stream",
    Marker: "event",
    Function: "kernel",
    Tree: "graph",
    Instance: "executable",
}
_HOLDERS = {
    Export: "another library's array",
    NumPyView: "an array that views it",
    Tether: "another library's graph",
}
_CONTAINERS = list, tuple, dict, set, types.MethodType, types.BuiltinMethodType


@attrs.frozen
class LiveResource:
    """A native object. With no `holders` it is about to go. `nbytes` is 0 except for memory."""

    kind: str
    handle: int
    device: int
    nbytes: int
    holders: tuple[str, ...]


def _held_by(root: object) -> Iterator[object]:
    """What `root` leads to through cudaflow's own objects, short of any other resource."""
    seen, pending = {id(root)}, [root]
    while pending:
        for item in gc.get_referents(pending.pop()):
            is_ours = type(item).__module__.startswith("cudaflow.")
            if id(item) in seen or not (is_ours or isinstance(item, _CONTAINERS)):
                continue
            seen.add(id(item))
            if not isinstance(item, Claim | Timeline) and (
                not isinstance(item, Resource) or isinstance(root, Tether)
            ):
                pending.append(item)
                yield item


def live_resources() -> list[LiveResource]:
    """Every stream, event, kernel, graph, executable and allocation that exists, largest first.

    It looks through Python's whole heap, so it is for debugging and not for a loop. It does not
    see what existed at a `gc.freeze()`.
    """
    # Not gc.get_objects(), whose list would hold the half-built tuples of other threads.
    classes: list[type] = [Native, Resource, NumPyView, BoundKernel]
    for known in classes:
        classes += known.__subclasses__()
    ours = [item for item in gc.get_referrers(*classes) if type(item) in classes]
    holders: dict[int, list[str]] = collections.defaultdict(list)

    def credit(root: object, name: str) -> None:
        for item in _held_by(root):
            holders[id(item)].append(name)

    credit(builtin.programs, "cudaflow itself")
    for item in ours:
        if isinstance(item, Resource) or type(item) in _HOLDERS:
            with contextlib.suppress(AttributeError):  # It is being made, or that failed.
                credit(item, _HOLDERS.get(type(item)) or repr(item))
    for item in ours:
        if isinstance(item, BoundKernel) and id(item) not in holders:
            credit(item, f"the bound {item!r}")

    found = []
    for native in ours:
        if not hasattr(native, "space" if isinstance(native, Block) else "holders"):
            continue
        if isinstance(native, Block) and native.handle:
            kind, nbytes = f"{native.space} memory", native.nbytes
        elif isinstance(native, Native) and type(native) in _KINDS:
            kind, nbytes = _KINDS[type(native)], 0
        else:
            continue
        with Harmless(native.device):
            queued = [] if native.is_unused() else ["queued work"]
        names = (*holders[id(native)], *queued)
        found.append(LiveResource(kind, int(native.handle), native.device, nbytes, names))
    return sorted(found, key=lambda resource: -resource.nbytes)
